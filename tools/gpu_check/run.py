"""Checks the engine on this machine's GPU, compares it with PyTorch, and writes one report.

The checks run side by side, while PyTorch compiles. The comparisons then have the GPU to themselves.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

BUNDLE = Path(__file__).resolve().parent
ENGINE = BUNDLE / "reid-engine"
CODE_PATHS = ("hopper", "ampere", "turing")
COMPARISONS = {"cfd-r50": (1, 64, 256), "saner-vit-b": (1, 64)}
PEERS = "eager,channels-last,compile,onnxruntime,tensorrt"
# Of the time allowed; the rest is for the comparisons.
CHECKS_SHARE = 0.55
LINES_QUOTED = 70
RANDOM_NETWORKS = 40
WRITE_MODEL = (
    "import sys, pathlib, reid_train.bench.subject as s; s.write_random_model(sys.argv[1], pathlib.Path(sys.argv[2]))"
)


@dataclass
class Job:
    title: str
    command: list[object]
    code_path: str = ""
    # Why it cannot run here.
    obstacle: str = ""
    is_quoted: bool = False
    environment: dict[str, str] = field(default_factory=dict)
    verdict: str = field(init=False, default="")
    output: str = field(init=False, default="")
    seconds: float = field(init=False, default=0)

    def run(self, deadline: float) -> "Job":
        start = time.monotonic()
        if self.obstacle or start >= deadline:
            self.verdict = f"NOT RUN: {self.obstacle or 'no time was left'}"
            return self
        settings = {"REID_ENGINE": str(ENGINE), "REID_REQUIRE_CUDA": "1", "REID_CUDA_PATH": self.code_path}
        process = subprocess.Popen(
            list(map(str, self.command)),
            env=os.environ | settings | self.environment | {"PYTHONPATH": str(BUNDLE / "python")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            self.output = process.communicate(timeout=deadline - start)[0]
            self.verdict = "passed" if process.returncode == 0 else f"FAILED with status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            self.output, self.verdict = process.communicate()[0], "FAILED: out of time"
        self.seconds = time.monotonic() - start
        print(f"{self.title}: {self.verdict}", flush=True)
        return self


def usable_code_paths() -> list[str]:
    """A path that this GPU or this build lacks is refused by name. Any other failure is for the checks to report."""

    def is_usable(code_path: str) -> bool:
        environment = os.environ | {"REID_CUDA_PATH": code_path}
        doctor = subprocess.run(
            [ENGINE, "doctor", "--device", "cuda"], env=environment, capture_output=True, check=False
        )
        return b"REID_CUDA_PATH is" not in doctor.stdout + doctor.stderr

    with ThreadPoolExecutor() as pool:
        return [path for path, usable in zip(CODE_PATHS, pool.map(is_usable, CODE_PATHS), strict=True) if usable]


def checks(code_paths: list[str], is_quick: bool) -> list[Job]:
    kernel_tests, tests = [BUNDLE / "kernel-tests", "--ignored"], BUNDLE / "python/tests/engine"
    chosen = "cuda and not starter" + " and not full_size" * is_quick
    pytest = [sys.executable, "-m", "pytest", "-q", "-s", "-p", "no:cacheprovider", "-k", chosen]
    no_sanitizer = "" if shutil.which("compute-sanitizer") else "compute-sanitizer is not on PATH"
    # The test that is skipped makes its fault with PTX of its own.
    step_down = [*kernel_tests, "check::tests", "--skip", "after_a_kernel_faults"]
    jobs = [
        Job("Every kernel against the CPU", [ENGINE, "doctor", "--device", "cuda"], is_quoted=True),
        Job("Stepping down, with the driver's compiler off", step_down, environment={"CUDA_DISABLE_PTX_JIT": "1"}),
        Job("Beside a host's waits and captures", [BUNDLE / "host-tests", "--ignored"]),
        Job("Library tests", [BUNDLE / "api-tests", "--ignored"]),
    ]
    for path in code_paths:
        jobs.append(Job(f"Kernel tests, {path}", [*kernel_tests], path))
        jobs.append(
            Job(f"Parity, {path}", [*pytest, tests / "test_parity.py", tests / "test_vit.py"], path, is_quoted=True)
        )
        for tool in ("memcheck", "racecheck"):
            command = [
                "compute-sanitizer",
                "--tool",
                tool,
                "--error-exitcode",
                9,
                *kernel_tests,
                "matches",
                "--test-threads",
                1,
            ]
            jobs.append(Job(f"compute-sanitizer {tool}, {path}", command, path, no_sanitizer))
    return jobs


def comparison(model: Path, batches: tuple[int, ...], chart: Path, obstacle: str, *options: object) -> Job:
    sizes = ",".join(map(str, batches))
    command = [sys.executable, "-m", "reid_train", "bench", "-m", model, "--device", "cuda", "--batch", sizes]
    return Job(
        f"{model.stem} against PyTorch, batch {sizes}",
        [*command, "--chart", chart, "--no-footprint", *options],
        "",
        obstacle,
        True,
    )


def write_report(path: Path, machine: str, jobs: list[Job], seconds: float) -> None:
    lines = [
        "# GPU check",
        "",
        f"{machine}. It took {seconds:.0f} s.",
        "",
        "| Check | Result | Seconds |",
        "|---|---|---|",
    ]
    lines += [f"| {job.title} | {job.verdict} | {job.seconds:.0f} |" for job in jobs]
    for job in jobs:
        if job.output and (job.is_quoted or job.verdict != "passed"):
            quoted = job.output.splitlines()[-LINES_QUOTED * (3 if job.is_quoted else 1) :]
            lines += ["", f"## {job.title}", "", *(f"    {line}" for line in quoted)]
    path.write_text("\n".join([*lines, ""]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("report"), help="a folder (default: report)")
    parser.add_argument(
        "--minutes", type=float, default=7.5, help="what has not ended by then is stopped (default: 7.5)"
    )
    parser.add_argument(
        "--quick", action="store_true", help="narrow models and the newest code path only, for a simulator"
    )
    parser.add_argument(
        "--max-autotune",
        action="store_true",
        help="race PyTorch's max-autotune in place of the checks, since it tunes for minutes and needs an idle GPU",
    )
    arguments, start = parser.parse_args(), time.monotonic()
    output, allowed = arguments.output.resolve(), 60 * arguments.minutes
    shutil.unpack_archive(BUNDLE / "programs.tar.xz", BUNDLE)
    doctor = subprocess.run([ENGINE, "doctor", "--device", "cpu", "--json"], capture_output=True, check=True)
    gpus = json.loads(doctor.stdout)["system"]["gpus"]
    if not gpus:
        sys.exit("the driver reports no GPU; `reid-engine doctor` says why")
    if not arguments.quick:
        os.environ["PROPTEST_CASES"] = str(RANDOM_NETWORKS)
    output.mkdir(parents=True, exist_ok=True)
    (models := BUNDLE / "models").mkdir(exist_ok=True)

    sees_gpu = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').sum().item()"]
    no_pytorch = "PyTorch cannot use this GPU" * bool(
        subprocess.run(sees_gpu, capture_output=True, check=False).returncode
    )
    sizes = {models / f"{name}.safetensors": batches for name, batches in COMPARISONS.items()}
    writers = [Job(f"Making {model.stem}", [sys.executable, "-c", WRITE_MODEL, model.stem, model]) for model in sizes]
    if arguments.quick:
        sizes = {(narrow := models / "narrow.safetensors"): (1, 2)}
        flags = ["--random", "--arch", "cfd-r18", "--width", 8, "--size", "64x32", "-o", narrow]
        writers = [Job("Making a narrow model", [sys.executable, "-m", "reid_train", "export", *flags])]

    def run_check(job: Job) -> Job:
        return job.run(start + CHECKS_SHARE * allowed)

    with ThreadPoolExecutor(2 * len(os.sched_getaffinity(0))) as pool:
        written = pool.map(run_check, writers)
        code_paths = usable_code_paths()[: 1 if arguments.quick else None]
        checked = pool.map(run_check, [] if arguments.max_autotune else checks(code_paths, arguments.quick))
        jobs = list(written)
        # These only fill PyTorch's cache of compiled code, so their times are dropped.
        options = ["--peers", "compile", "--rounds", 2]
        for job in (
            comparison(model, (batch,), models / "chart.png", no_pytorch, *options)
            for model in sizes
            for batch in sizes[model]
        ):
            job.title = f"Compiling for {job.title}"
            pool.submit(run_check, job)
        jobs += checked

    options = ["--peers", "compile,max-autotune" if arguments.max_autotune else PEERS, "--rounds", 9]
    timed = [comparison(model, sizes[model], output / f"{model.stem}.png", no_pytorch, *options) for model in sizes]
    for model in list(sizes)[:1]:
        bench = [
            ENGINE,
            "bench",
            "-m",
            model,
            "--device",
            "cuda",
            "--seconds",
            0.5,
            "--batch",
            ",".join(map(str, sizes[model][:2])),
        ]
        timed.append(Job(f"{model.stem}, tuned and profiled", [*bench, "--tune", "--profile"], is_quoted=True))
        in_8_bits = ["--precision", "int8", "--peers", "tensorrt", "--rounds", 5]
        timed.append(race := comparison(model, sizes[model][:2], output / "int8.png", no_pytorch, *in_8_bits))
        race.title = f"{model.stem} in 8 bits"
    jobs += [job.run(start + allowed) for job in timed]

    write_report(output / "report.md", gpus[0]["name"], jobs, time.monotonic() - start)
    print(f"wrote {output / 'report.md'}")
    return int(any(job.verdict != "passed" for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
