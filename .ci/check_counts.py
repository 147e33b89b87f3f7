"""Checks ptxsim's counts for one image through cfd-r50 against the project's limits."""

import csv
import sys
from pathlib import Path

COLUMNS = "device kernel sms blocks threads shared peak instructions flops footprint asked sectors passes ideal local"
NETWORK_FLOPS = 12.16e9
MOST_LAUNCHES = 80
MOST_BANK_PASSES = 1.1


def main(profile: Path) -> None:
    launches = list(csv.DictReader(profile.read_text().splitlines(), COLUMNS.split(), delimiter="\t"))
    flops = [int(launch["flops"]) for launch in launches if launch["kernel"].startswith("conv")]
    bank_passes = max(int(launch["passes"]) / max(int(launch["ideal"]), 1) for launch in launches)
    local_bytes = sum(int(launch["local"]) for launch in launches)
    print(
        f"{launches[0]['device']}: {len(launches)} launches, {sum(flops) / 1e9:.2f} GFLOP on tensor cores, "
        f"bank passes at worst {bank_passes:.2f}x of ideal, {local_bytes} bytes of local memory"
    )
    limits = {
        "a convolution is not on tensor cores": min(flops) > 0 and sum(flops) >= NETWORK_FLOPS,
        "too many launches": len(launches) <= MOST_LAUNCHES,
        "too many bank conflicts": bank_passes <= MOST_BANK_PASSES,
        "a kernel uses local memory": local_bytes == 0,
    }
    if broken := [problem for problem, holds in limits.items() if not holds]:
        sys.exit("; ".join(broken))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
