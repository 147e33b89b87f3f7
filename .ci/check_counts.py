"""Checks ptxsim's counts for cfd-r50 against the project's limits: `check_counts.py ALONE ONE TWO [ONE_8 TWO_8]`.

ALONE is one image on the whole GPU. ONE and TWO are one image and two on a single multiprocessor, which they fill, so
that they take the kernels of a large batch. ONE_8 and TWO_8 are the same in 8 bits.
"""

import csv
import sys
from pathlib import Path

COLUMNS = "device kernel sms blocks threads shared peak instructions flops footprint asked sectors passes ideal local"
PRODUCTS = ("conv", "stem", "bottleneck", "cin_conv")
NETWORK_FLOPS = 12.16e9
FLOPS_OF_A_PRODUCT = 2 * 16 * 8 * 16
MOST_ADDED_FLOPS = 13.4e9
MOST_ADDED_BYTES = 47.5e6
# An 8-bit product counts half.
MOST_ADDED_IN_8_BITS = {"flops": 7e9, "footprint": 33e6}
MOST_LAUNCHES = 60
MOST_BANK_PASSES = 1.1
# Turing's registers also carry weights, so it parks part of a projection in shared memory.
MOST_PASSES_OF_A_PRODUCT = {"t4": 2.45, "orin": 2.31}
MOST_BYTES_OF_A_SPLIT_BLOCK = 0.3e6
# Hopper's fused kernels round otherwise than its convolutions, so a small batch may not run their steps apart.
FEWEST_BLOCKS = {"t4": 48, "orin": 48, "h100": 12}

Launches = list[dict[str, str]]


def read(profile: str) -> Launches:
    return list(csv.DictReader(Path(profile).read_text().splitlines(), COLUMNS.split(), delimiter="\t"))


def total(launches: Launches, column: str) -> int:
    return sum(int(launch[column]) for launch in launches)


def named(launches: Launches, *prefixes: str) -> Launches:
    return [launch for launch in launches if launch["kernel"].startswith(prefixes)]


def largest_ratio(launches: Launches, column: str, divisor: str) -> float:
    return max((int(launch[column]) / max(int(launch[divisor]), 1) for launch in launches), default=0)


def holds_in_8_bits(one: Launches, two: Launches) -> bool:
    added = {column: total(two, column) - total(one, column) for column in MOST_ADDED_IN_8_BITS}
    print(f"In 8 bits it adds {added['flops'] / 1e9:.2f} GFLOP and {added['footprint'] / 1e6:.2f} MB.")
    return all(0 < added[column] <= most for column, most in MOST_ADDED_IN_8_BITS.items())


def main(alone: Launches, one: Launches, two: Launches, *in_8_bits: Launches) -> None:
    everything, products = sum(in_8_bits, alone + one + two), named(alone, *PRODUCTS)
    added_flops, added_bytes = (total(two, column) - total(one, column) for column in ("flops", "footprint"))
    launches = len(alone) - len(named(alone, "resize"))
    device, blocks = alone[0]["device"], min(int(launch["blocks"]) for launch in products)
    split_bytes = largest_ratio(named(alone, "split"), "asked", "blocks")
    bank_passes, local_bytes = largest_ratio(everything, "passes", "ideal"), total(everything, "local")
    product_passes = FLOPS_OF_A_PRODUCT * largest_ratio(named(two, "bottleneck"), "passes", "flops")
    print(
        f"{device}: one image takes {launches} launches and {total(alone, 'flops') / 1e9:.2f} GFLOP, with "
        f"{blocks} blocks or more in a convolution and {split_bytes / 1e6:.2f} MB for a block of split. In a large "
        f"batch it adds {added_flops / 1e9:.2f} GFLOP and {added_bytes / 1e6:.2f} MB, and a bottleneck's product takes "
        f"{product_passes:.2f} passes. Bank passes: {bank_passes:.2f}x of ideal. Local memory: {local_bytes} bytes."
    )
    is_on_tensor_cores = all(int(launch["flops"]) for launch in products) and total(products, "flops") >= NETWORK_FLOPS
    limits = {
        "a convolution is not on tensor cores": is_on_tensor_cores,
        "the second image's tiles pad too much": 0 < added_flops <= MOST_ADDED_FLOPS,
        "the second image moves too many bytes": 0 < added_bytes <= MOST_ADDED_BYTES,
        "too many launches": launches <= MOST_LAUNCHES,
        "a convolution has too few blocks": blocks >= FEWEST_BLOCKS[device],
        "a block of split reads too much": 0 < split_bytes <= MOST_BYTES_OF_A_SPLIT_BLOCK,
        "too many bank conflicts": bank_passes <= MOST_BANK_PASSES,
        "a kernel uses local memory": local_bytes == 0,
    }
    if in_8_bits:
        limits["in 8 bits, the second image does too much"] = holds_in_8_bits(*in_8_bits)
    # What `wgmma` reads from shared memory is not counted.
    if device != "h100":
        limits["a bottleneck reads shared memory too often"] = 0 < product_passes <= MOST_PASSES_OF_A_PRODUCT[device]
    if broken := [problem for problem, holds in limits.items() if not holds]:
        sys.exit("; ".join(broken))


if __name__ == "__main__":
    main(*map(read, sys.argv[1:]))
