"""Real engines, each made slow in another way: `check` names the cause, and its printed fix then cures it.

DOCTOR_TEST_BUILDS        a folder with `cuda`, `cpu` and `vulkan`: current llama.cpp builds (never downloaded)
DOCTOR_TEST_TORCH_PYTHON  a Python that has PyTorch with CUDA; by default, this one
DOCTOR_TEST_STUBS         a folder with the toolkit's stub libcuda.so; by default, the one under /usr/local/cuda

The GPU must be otherwise idle. The long context is sized to overfill one of 80 GB.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from tests.engine.models import sparse
from tests.gpu.conftest import _lacking
from tests.support.ports import spare_port

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

LAYERS = 44
TORCH = """
import time, torch
numbers = torch.ones(1 << 28, device="cuda" if torch.cuda.is_available() else "cpu")
print("ready on", numbers.sum().device, flush=True)
time.sleep(200)
"""
HOLD = """
import ctypes, sys, time
cuda, context, free, whole = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context))
assert not cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(whole))
assert not cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(free.value - int(sys.argv[1])))
print("ready", flush=True)
time.sleep(200)
"""
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Case:
    """A program, and the finding that it should get. A healthy one gets none."""

    command: list[str]
    id: str = ""
    says: str = ""
    env: dict = field(default_factory=dict)
    better_build: Path | None = None
    """What the user would install, where the fix is to install something."""


class Started:
    def __init__(self, case, log):
        self.case, self.log = case, log
        self.port = spare_port() if case.command[0].endswith("llama-server") else None
        env = {name: value for name, value in (os.environ | case.env).items() if value is not None}
        port = ["--port", str(self.port)] if self.port else []
        with log.open("wb") as output:
            self.process = subprocess.Popen([*case.command, *port], env=env, stdout=output, stderr=output)

    def wait(self, deadline):
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if self.ask("/health") if self.port else "ready" in self.log.read_text():
                    return
            time.sleep(0.1)
        print(f"{self.log.stem} did not come up:", self.log.read_text()[-800:])

    def ask(self, path, **body):
        data = json.dumps(body).encode() if body else None
        with DIRECT.open(f"http://127.0.0.1:{self.port}{path}", data, timeout=15) as reply:
            return json.load(reply)

    def work(self):
        """The program's own word on how it does, or None if it does not answer."""
        if not self.port:
            return next(iter(re.findall("ready on .*", self.log.read_text())), None)
        with contextlib.suppress(OSError):
            timings = self.ask("/completion", prompt=[1000], n_predict=6, logit_bias=[[1000, 100]])["timings"]
            return f"{timings['predicted_per_second']:.0f} tokens/s"

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def builds(request):
    return Path(os.environ.get("DOCTOR_TEST_BUILDS") or _lacking(request.config, "DOCTOR_TEST_BUILDS")).absolute()


@pytest.fixture
def server(builds, tmp_path):
    dense = sparse.small(tmp_path / "dense.gguf", LAYERS)

    def command(*flags, build=builds / "cuda", model=dense):
        return list(map(str, [build / "llama-server", "-m", model, "-c", 1024, "-t", 4, "--no-warmup", *flags]))

    return command


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def all_of(cases):
            started = {name: Started(case, tmp_path / f"{name}.log") for name, case in cases.items()}
            deadline = time.monotonic() + 25
            for each in started.values():
                stack.callback(each.stop)
            for each in started.values():
                each.wait(deadline)
            return started

        yield all_of


def looked_at(cli, started):
    """By name: what one plain `check` says of each program, and how that program works. It prints both."""
    check = cli("check", "--json", env={"DOCTOR_APPS": "on"})
    running = {entry["pid"]: entry for entry in check.json["running"]}
    print(f"check exits with {check.code}; of the machine:")
    theirs = {finding["summary"] for entry in running.values() for finding in entry["findings"]}
    print(*(f"  {each}" for each in check.json["findings"] if each["summary"] not in theirs), sep="\n")
    seen = {}
    for name, each in started.items():
        entry = running.get(each.process.pid, {"models": [], "findings": [], "vram": None, "state": "not listed"})
        faults = [finding for finding in entry["findings"] if finding["severity"] != "info"]
        seen[name] = entry | {"faults": faults, "work": each.work()}
        print(f"{name}: {entry['state']}, {entry['models']}, VRAM {entry['vram']}, {seen[name]['work']}")
        for finding in entry["findings"]:
            print(
                f"  {finding['severity']} [{finding['id']}] {finding['summary']}", *finding["evidence"], sep="\n    | "
            )
            print(f"    Fix: {finding['fix']['text']}", *finding["fix"]["commands"], sep="\n    $ ")
    return seen


def with_fix(case, fix):
    """The program as a user would start it, after doing what the fix says."""
    line = "\0".join(case.command)
    if dropped := re.search("(?:without|in place of) `(.+?)`", fix["text"]):
        line = line.replace("\0" + dropped[1].replace(" ", "\0"), "")
    command = line.split("\0")
    if added := re.search("again with `(.+?)`", fix["text"]):
        command += added[1].split()
    if case.better_build:
        command[0] = str(case.better_build / "llama-server")
    return replace(case, command=command, env=case.env | fix["env"])


def problems_of(cli, start, started, also=lambda finding: None):
    """Diagnoses the programs, starts the faulty ones again with their fixes, and lists all that went wrong."""
    problems, fixed = [], {}
    for name, entry in looked_at(cli, started).items():
        case, ids = started[name].case, [finding["id"] for finding in entry["faults"]]
        started[name].stop()
        if entry["state"] != "running" or not entry["work"] or ids != list(filter(None, [case.id])):
            problems.append(f"{name}: {entry['state']} with {ids}, {entry['work']}")
        elif not case.id and entry["findings"]:
            problems.append(f"{name} is healthy, and got {entry['findings']}")
        elif case.id:
            (finding,) = entry["faults"]
            if not re.search(case.says, f"{finding['summary']} {finding['fix']['text']}"):
                problems.append(f"{name} does not say {case.says}")
            also(finding)
            fixed[name] = with_fix(case, finding["fix"])
    print("After the fixes:")
    for name, entry in looked_at(cli, start(fixed)).items():
        places = [model["place"] for model in entry["models"]]
        wanted = ["cpu"] if "none" in fixed[name].command else ["gpu"]
        placed = "on cuda" in (entry["work"] or "") if entry.get("engine") == "pytorch" else places == wanted
        if entry["faults"] or not entry["work"] or not placed:
            problems.append(f"{name} is not cured: {places}, {entry['work']}")
    return problems


def test_faults_of_builds_flags_and_variables_beside_healthy_engines(cli, start, server, builds, tmp_path):
    cuda, vulkan = builds / "cuda", builds / "vulkan"
    lacking, slow, upgraded = (
        shutil.copytree(cuda, tmp_path / name, symlinks=True) for name in ("lacking", "slow", "upgraded")
    )
    # Every runtime is in the loader's cache here, so this copy asks for the driver by a name that is not.
    back_end = lacking / "libggml-cuda.so"
    back_end.write_bytes(back_end.read_bytes().replace(b"\0libcuda.so.1\0", b"\0libcudx.so.1\0", 1))
    (lacking / "runtime").mkdir()
    (lacking / "runtime/libcudx.so.1").symlink_to(_real_libcuda())
    for variant in set(slow.glob("libggml-cpu-*")) - {slow / "libggml-cpu-x64.so"}:
        variant.unlink()
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / re.search(rb"libcublas\.so\.\d+", back_end.read_bytes())[0].decode()).touch()
    moe = sparse.small(tmp_path / "moe.gguf", LAYERS // 4, experts=32)
    torch = [os.environ.get("DOCTOR_TEST_TORCH_PYTHON", sys.executable), "-c", TORCH]

    def first_on_path(folder):
        return {"LD_LIBRARY_PATH": ":".join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}

    cases = {
        "healthy-cuda": Case(server()),
        "healthy-unmapped": Case(server("--load-mode", "none")),
        "healthy-vulkan": Case(server(build=vulkan)),
        "healthy-torch": Case(torch),
        "few-layers": Case(server("-ngl", 3), "engine.partial-offload", f"3 of {LAYERS + 1} layers"),
        "experts": Case(server("--cpu-moe", model=moe), "engine.partial-offload", "experts"),
        "cache-in-ram": Case(server("-nkvo"), "engine.partial-offload", "cache in RAM"),
        "cpu-build": Case(server(build=builds / "cpu"), "engine.cpu-fallback", "no GPU code.*CUDA build", {}, cuda),
        "hidden": Case(server(), "device.hidden", "CUDA_VISIBLE_DEVICES", {"CUDA_VISIBLE_DEVICES": ""}),
        "hidden-vulkan": Case(server(build=vulkan), "device.hidden", "GGML_VK", {"GGML_VK_VISIBLE_DEVICES": ""}),
        "hidden-torch": Case(torch, "device.hidden", "CUDA_VISIBLE_DEVICES", {"CUDA_VISIBLE_DEVICES": "7"}),
        "off-the-path": Case(server(build=lacking), "loader.missing-library", "libcudx"),
        "cut-library": Case(server(), "loader.missing-library", "libcublas.*damaged", first_on_path(tmp_path / "cut")),
        "no-vectors": Case(server("--device", "none", build=slow), "engine.slow-build", "AVX2", {}, cuda),
        "upgraded": Case(server(build=upgraded), "engine.stale-server", "[Rr]estart"),
    }
    stub = Path(os.environ.get("DOCTOR_TEST_STUBS", "/usr/local/cuda/lib64/stubs"), "libcuda.so")
    if stub.exists():
        (tmp_path / "stubs").mkdir()
        shutil.copy(stub, tmp_path / "stubs/libcuda.so.1")
        cases["stub"] = Case(server(), "loader.stub", "stub", first_on_path(tmp_path / "stubs"))
    started = start(cases)
    Path(shutil.copy(cuda / "llama-server", tmp_path / "new")).replace(upgraded / "llama-server")

    assert problems_of(cli, start, started) == []


def test_a_context_that_no_card_holds(cli, start, server):
    case = Case(server("-c", 131072), "engine.partial-offload", r"context of 131072.*with \d+ the whole model")
    assert problems_of(cli, start, start({"long-context": case})) == []


def test_a_card_that_another_program_fills(cli, start, server):
    holder = start({"holder": Case([sys.executable, "-c", HOLD, "3500000000"])})["holder"]
    case = Case(server("-c", 4096), "engine.partial-offload", rf"Stop \S+ \(process {holder.process.pid}\)")
    assert problems_of(cli, start, start({"full-card": case}), also=lambda _: holder.stop()) == []


def _real_libcuda():
    code = "import ctypes; ctypes.CDLL('libcuda.so.1'); print(open('/proc/self/maps').read())"
    return re.search(r"/\S*libcuda\.so\S*", subprocess.check_output([sys.executable, "-c", code], text=True))[0]
