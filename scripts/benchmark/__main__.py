"""Measures engine-doctor against its speed targets, and prints a Markdown table. docs/performance.md has the method."""

import argparse
import compileall
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cpu_answer
import cpu_rows
import gpu_rows
import psutil
import serving_rows
from timing import ROOT, Absent, Bench, Line

CPU_ROWS = {
    "check-no-gpu": cpu_rows.check,
    "inspect": cpu_rows.inspect,
    "install": cpu_rows.install,
    "install-cuda": cpu_rows.install_cuda,
    "cpu-answer": cpu_answer.cpu_answer,
    "download": cpu_rows.download,
    "matrix": cpu_rows.matrix,
    "explain": cpu_rows.explain,
}
GPU_ROWS = {"check-gpu": gpu_rows.check, "check-running": gpu_rows.check_running, "first-answer": gpu_rows.first_answer}
ROWS = CPU_ROWS | GPU_ROWS | {"serving": serving_rows.serving}
GROUPS = {"cpu": CPU_ROWS, "gpu": GPU_ROWS}


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    parts = [cpu, f"{len(os.sched_getaffinity(0))} cores", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        cards = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
        parts += [card.replace(", ", " with driver ") for card in cards]
    return ", ".join([*parts, f"Python {platform.python_version()}"])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python scripts/benchmark", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join([*GROUPS, *ROWS])}. Default: cpu.")
    parser.add_argument("--runs", type=int, help="Runs of each command. Default: 3 of slow ones, up to 15 of quick.")
    parser.add_argument("--package", type=Path, help="For first-answer: an archive with only PTX for this GPU.")
    parser.add_argument("--model", type=Path, help="For first-answer: a GGUF file.")
    parser.add_argument("--server", type=Path, help="For check-running: a CUDA llama-server.")
    parser.add_argument("--torch-python", default=sys.executable, help="For check-gpu: a Python that has PyTorch.")
    parser.add_argument("--engine", type=Path, help="For serving: the folder of a current CUDA llama-server.")
    parser.add_argument("--cases", nargs="+", choices=serving_rows.CASES, help="For serving: shape and GiB left free.")
    each_tune = "For serving: the time of each tune, or one on 12 GiB and one on 24."
    parser.add_argument("--minutes", type=float, nargs="+", default=[3], help=each_tune)
    parser.add_argument("--tuned", nargs="*", choices=serving_rows.CASES, help="For serving: tune only these cases.")
    options = parser.parse_args()
    options.rows = [row for name in options.rows or ["cpu"] for row in GROUPS.get(name, [name])]
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}")
    return options


def main() -> int:
    options = parse()
    sys.path.append(str(ROOT))
    for package in ("doctor", "engine", "feed"):
        compileall.compile_dir(ROOT / package, quiet=1)
    print(f"{hardware()}; load {os.getloadavg()[0]:.1f} at the start.\n")
    print("| What | Measured | Figure | Target | Result |\n|---|---|---|---|---|", flush=True)
    failed = False
    for name in options.rows:
        with tempfile.TemporaryDirectory(prefix="engine-doctor-benchmark-") as scratch:
            try:
                for line in ROWS[name](Bench(Path(scratch), options)):
                    print(line, flush=True)
            except Absent as absent:
                print(Line(name, f"not measured: {absent}"), flush=True)
            except subprocess.CalledProcessError as error:
                # One broken row must not cost the others their turn on a rented GPU.
                print(Line(name, f"not measured: a command ended with {error.returncode}"), flush=True)
                print(error, error.output[-4000:], sep="\n", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
