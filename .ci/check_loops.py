"""Checks the kernels' tensor-core loops against the project's limits.

`check_loops.py COUNTS LISTING`: a table of each loop's cycles on sm_87, and `cuobjdump -sass` of sm_75's code.
"""

import re
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

MOST_CYCLES = {"conv_128x128": 8.5, "conv_64x64": 9.5, "conv_32x32": 14, "integer_conv_128x128": 8.5}
# A bottleneck's loops, in order: its 3x3, the two 1x1s together, and the widening one alone.
MOST_BOTTLENECK_CYCLES = (9.5, 12, 15)
LEAST_CYCLES_TO_USE = 500
NO_COUNTER = 7


class Instruction(NamedTuple):
    text: str
    stall: int
    # A load raises one of six counters until its data arrives, and a reader waits for some of them to be zero.
    raises: int
    awaits: int


def instructions(listing: str) -> list[Instruction]:
    encoded = re.findall(r"\*/\s+([^/]+?) ?;.*\n\s+/\* 0x(\w{16})", listing)
    controls = [(text, int(word, 16) >> 41) for text, word in encoded]
    return [Instruction(text, bits % 16, bits >> 5 & 7, bits >> 11 & 63) for text, bits in controls]


def branch_target(instruction: Instruction) -> int | None:
    found = re.search(r"BRA.* 0x(\w+)", instruction.text)
    return int(found[1], 16) // 16 if found else None


def first_loop(code: list[Instruction]) -> list[Instruction]:
    """One round of the first loop with products: the shortest that skips no product and no load."""
    ends = [(branch_target(instruction) or last, last) for last, instruction in enumerate(code)]
    first, last = next((a, b) for a, b in ends if any("MMA" in it.text for it in code[a:b]))

    @cache
    def rest(index: int) -> tuple[int, int, tuple[int, ...]]:
        if index == last:
            return 0, 0, (last,)
        target, text = branch_target(code[index]), code[index].text
        ways = [index + 1] if target is None or re.search(r"^@|BRA !?U?P", text) else []
        ways += [target] if target and index < target <= last else []
        skipped, length, path = min(map(rest, ways), default=(len(code), 0, ()))
        return skipped - ("MMA" in text or "LDG" in text), length + 1, (index, *path)

    for index in range(last, first, -1):
        rest(index)
    return [code[index] for index in rest(first)[2]]


def cycles_to_first_wait(loop: list[Instruction]) -> int:
    """The least, over the loop's global loads. A wait for an earlier load on the same counter counts too."""

    def of_load(index: int) -> int:
        following = loop[index + 1 :] + loop
        end = next(steps for steps, it in enumerate(following) if it.awaits >> loop[index].raises & 1)
        return loop[index].stall + sum(it.stall for it in following[:end])

    return min(of_load(index) for index, it in enumerate(loop) if "LDG" in it.text and it.raises != NO_COUNTER)


def problems(counts: str, listing: str) -> list[str]:
    loops: dict[str, list[tuple[int, float]]] = {}
    for kernel, _, _, branches, _, cycles, _ in map(str.split, counts.splitlines()[1:]):
        loops.setdefault(kernel, []).append((int(branches), float(cycles)))
    bottlenecks = [kernel for kernel in loops if kernel.startswith("bottleneck")]
    limits = {kernel: [most] * len(loops[kernel]) for kernel, most in MOST_CYCLES.items()}
    limits |= dict.fromkeys(bottlenecks, list(MOST_BOTTLENECK_CYCLES))
    functions = {text.split()[0]: text for text in listing.split("Function : ")[1:]}
    found = [] if bottlenecks else ["there are no bottlenecks"]
    for kernel, most in limits.items():
        wait = cycles_to_first_wait(first_loop(instructions(functions[kernel])))
        print(f"{kernel}: {[cycles for _, cycles in loops[kernel]]} cycles a product; on sm_75, {wait} to a load's use")
        for (branches, cycles), limit in zip(loops[kernel], most, strict=True):
            found += [f"{kernel} takes {cycles} cycles a product, of at most {limit}"] * (cycles > limit)
            found += [f"a loop of {kernel} has {branches} branches"] * (branches > 1)
        found += [f"{kernel} waits for a load after {wait} cycles"] * (wait < LEAST_CYCLES_TO_USE)
    return found


if __name__ == "__main__":
    sys.exit("; ".join(problems(*(Path(name).read_text() for name in sys.argv[1:]))) or None)
