"""Checks ptxsim's counts for cfd-r50 against the project's limits: `check_counts.py BATCH_1.tsv BATCH_2.tsv`."""

import csv
import sys
from pathlib import Path

COLUMNS = "device kernel sms blocks threads shared peak instructions flops footprint asked sectors passes ideal local"
PRODUCTS = ("conv", "stem", "bottleneck", "cin_conv")
NETWORK_FLOPS = 12.16e9
MOST_ADDED_FLOPS = 13.4e9
MOST_ADDED_BYTES = 50e6
MOST_LAUNCHES = 60
MOST_BANK_PASSES = 1.1

Launches = list[dict[str, str]]


def read(profile: str) -> Launches:
    return list(csv.DictReader(Path(profile).read_text().splitlines(), COLUMNS.split(), delimiter="\t"))


def total(launches: Launches, column: str) -> int:
    return sum(int(launch[column]) for launch in launches)


def main(one: Launches, two: Launches) -> None:
    added_flops, added_bytes = (total(two, column) - total(one, column) for column in ("flops", "footprint"))
    bank_passes = max(int(launch["passes"]) / max(int(launch["ideal"]), 1) for launch in one + two)
    launches, local_bytes = max(len(one), len(two)), total(one + two, "local")
    print(
        f"{one[0]['device']}: {launches} launches; {total(one, 'flops') / 1e9:.2f} GFLOP for one image; "
        f"a second adds {added_flops / 1e9:.2f} GFLOP and {added_bytes / 1e6:.1f} MB; "
        f"bank passes at worst {bank_passes:.2f}x of ideal; {local_bytes} bytes of local memory"
    )
    products = [int(launch["flops"]) for launch in one if launch["kernel"].startswith(PRODUCTS)]
    limits = {
        "a convolution is not on tensor cores": min(products) > 0 and sum(products) >= NETWORK_FLOPS,
        "the second image's tiles pad too much": 0 < added_flops <= MOST_ADDED_FLOPS,
        "the second image moves too many bytes": 0 < added_bytes <= MOST_ADDED_BYTES,
        "too many launches": launches <= MOST_LAUNCHES,
        "too many bank conflicts": bank_passes <= MOST_BANK_PASSES,
        "a kernel uses local memory": local_bytes == 0,
    }
    if broken := [problem for problem, holds in limits.items() if not holds]:
        sys.exit("; ".join(broken))


if __name__ == "__main__":
    main(*map(read, sys.argv[1:]))
