"""A comparison as a table and as a chart."""

import io
import statistics
from collections.abc import Sequence

from .footprint import Footprint
from .turns import ENGINE, Race, Runner


def _row(race: Race, runner: Runner) -> str:
    start = f"{race.batch:5}  {runner.name:14}"
    if runner.problem:
        return f"{start}  not timed: {runner.problem}"
    start += f"  {1000 * statistics.median(runner.seconds) / race.batch:11.3f}  {runner.distance:8.1e}"
    if runner.name == ENGINE:
        return start
    low, middle, high = race.speed_up_over(runner)
    return f"{start}  {middle:.2f}x ({low:.2f} to {high:.2f})"


def table(title: str, races: Sequence[Race], footprints: dict[str, Footprint]) -> str:
    lines = [title, "", "batch  runner          ms an image  distance  the engine's speed-up (quartiles)"]
    lines += [_row(race, runner) for race in races for runner in race.runners]
    lines += ["", "From launch to one embedding"] if footprints else []
    for name, footprint in footprints.items():
        megabytes = footprint.peak_host_bytes / 1e6
        lines.append(f"  {name:14}  {footprint.cold_start_seconds:6.2f} s  {megabytes:6.0f} MB of host memory")
    return "\n".join(lines)


def chart(title: str, races: Sequence[Race]) -> bytes:
    """A PNG with a panel for each batch size. Whiskers are quartiles."""
    from matplotlib.figure import Figure  # slow to import, and other commands have no use for it

    figure = Figure(figsize=(max(5.5 * len(races), 8), 4.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, race in zip(figure.subplots(1, len(races), squeeze=False)[0], races, strict=True):
        for runner in (runner for runner in race.runners if runner.seconds):
            low, middle, high = statistics.quantiles((race.batch / s for s in runner.seconds), method="inclusive")
            is_engine = runner.name == ENGINE
            bar = axes.barh(
                f"{runner.name}\n{runner.distance:.0e} from fp32",
                middle,
                xerr=[[middle - low], [high - middle]],
                color="navy" if is_engine else "lightsteelblue",
                ecolor="grey",
            )
            ratio = "" if is_engine else f"  (engine {race.speed_up_over(runner)[1]:.2f}×)"
            axes.bar_label(bar, [f"{middle:,.1f}{ratio}"], padding=3)
        axes.set(title=f"batch {race.batch}", xlabel="images/s", xlim=(0, 1.6 * axes.get_xlim()[1]))
        axes.invert_yaxis()
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
