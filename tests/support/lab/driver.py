"""Builds the stand-in libraries of fixtures/driver once, and places copies with their settings written in."""

import functools
import hashlib
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from tests.support.lab.description import describe
from tests.support.lab.hardware import abilities, find_card
from tests.support.materials import FIXTURES, ROOT, cached, need

SOURCES = FIXTURES / "driver"
KERNEL = ROOT / "engine/driver/kernel.ptx"
PROGRAM = [sys.executable, "-IS", str(Path(__file__).with_name("program.py"))]
RIGHT_OUTPUT = [number * 1664525 + number for number in range(64)]
MARKER = b"@@ settings go here @@"
ROOM = 16384
STEMS = {"cuda": "libcuda.so", "nvml": "libnvidia-ml.so", "jit": "libnvidia-ptxjitcompiler.so"}
BUILDS = {
    "cuda": ("cuda.c", "cuda"),
    "cuda-11": ("cuda.c", "cuda", "-DCUDA_11"),
    "front": ("front.c", "cuda"),
    "nvml": ("nvml.c", "nvml"),
    "jit": ("jit.c", "jit"),
    "jit-without-entry": ("jit.c", "jit", "-DNO_ENTRY_POINT"),
}
COMPUTE_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}


def _compile(folder):
    for name, (source, part, *defines) in BUILDS.items():
        flags = ["-shared", "-fPIC", "-O1", "-Wall", "-fvisibility=hidden", "-Wl,-Bsymbolic", *defines]
        soname = f"-Wl,-soname,{STEMS[part]}.1"
        subprocess.run(["cc", *flags, soname, SOURCES / source, "-o", folder / name, "-ldl"], check=True)


@functools.cache
def _built():
    need(sys.platform == "linux" and shutil.which("cc"), "Linux and a C compiler, for the stand-in driver")
    recipe = repr(BUILDS).encode() + b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return cached(f"stand-in-driver-{hashlib.sha256(recipe).hexdigest()[:12]}", _compile)


def _ask_for_glibc(image, version):
    """Renames the oldest symbol version that the library needs, so that the real loader refuses it."""
    oldest = re.search(rb"GLIBC_2\.(2\.5|17)\0", image)[0]
    return image.replace(oldest, f"GLIBC_{version}".encode()[: len(oldest) - 1].ljust(len(oldest), b"\0"), 1)


def write_library(path, build, settings):
    lines = (f"{key}={int(value) if isinstance(value, bool) else value}\0" for key, value in settings.items())
    text = "".join(lines).encode()
    assert len(text) < ROOM
    if build == "cuda" and settings["cuda"] < 12000:
        build = "cuda-11"
    image = bytearray((_built() / build).read_bytes())
    start = image.index(MARKER)
    image[start : start + ROOM] = text.ljust(ROOM, b"\0")
    if wanted := settings.get("needs_glibc"):
        image = _ask_for_glibc(image, wanted)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(image)
    path.chmod(0o755)


def install_library(folder, build, settings):
    """As a Linux driver's installer does it: a file named for the version, and links to it. Returns their names."""
    stem = STEMS[BUILDS[build][1]]
    real = f"{stem}.{settings['version']}"
    write_library(folder / real, build, settings)
    links = {f"{stem}.1": real, stem: f"{stem}.1"}
    for name, target in links.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)
    return [real, *links]


def gpu_uuid(index, kind="GPU"):
    return f"{kind}-{uuid.uuid5(uuid.NAMESPACE_OID, f'{kind} {index}')}"


def gpu_serial(index):
    return f"165492300{index:04}"


def gpu_bus(index):
    return 1 + 0x1A * index


def fault_settings(faults):
    return {f"fault.{call}": what for call, what in faults.items()}


def _gpu_settings(index, gpu):
    card = find_card(gpu.card)
    total = gpu.total_mib or card.mib
    return {
        "name": card.name,
        "arch": card.arch,
        "pci_id": card.pci_id,
        "integrated": card.integrated,
        "bus": gpu_bus(index),
        "uuid": gpu_uuid(index),
        "serial": gpu_serial(index),
        "total_mib": total,
        "free_mib": total - 200 if gpu.free_mib is None else gpu.free_mib,
        "compute_mode": COMPUTE_MODES[gpu.mode],
        "unavailable": gpu.mode == "prohibited" or (gpu.mode == "exclusive" and gpu.used_by > 0),
        "used_by": gpu.used_by,
        "lost": gpu.lost,
        "computes": gpu.computes,
        **(_mig_settings(index, gpu.mig) if gpu.mig else {}),
        **fault_settings(gpu.faults),
    }


def _mig_settings(index, profile):
    gigabytes = int(re.fullmatch(r"\dg\.(\d+)gb", profile)[1])
    return {"mig": profile, "mig_uuid": gpu_uuid(index, "MIG"), "mig_mib": gigabytes * 1000}


def driver_settings(version, driver, gpus, cache):
    """The settings of a library of `version` that can reach `gpus` through `driver`."""
    cuda, ptx_isa = abilities(version)
    return {
        "version": version,
        "driver": driver.version,
        "cuda": cuda,
        "ptx_isa": ptx_isa,
        "cache": cache,
        "warm_cache": driver.warm_cache,
        "peers": driver.peers,
        "kernel_source": KERNEL,
        "gpus": len(gpus),
        **{f"gpu{i}.{key}": value for i, gpu in enumerate(gpus) for key, value in _gpu_settings(i, gpu).items()},
    }


def stand_in_driver(scratch, gpus=("sm_89",), *, foreign_jit=None, **driver):
    """The environment variables that give a process a stand-in driver, with no namespace.

    `gpus` and the keywords are those of a machine's `gpus` and `[driver]`: `version="550.54.14"`,
    `faults={"cuInit": "segv"}`, `parts=["cuda", "nvml"]`. `foreign_jit` is the version of another driver's JIT library
    to put first on the path.
    """
    machine = describe({"gpus": list(gpus), "driver": driver})
    home = Path(scratch) / "stand-in-driver"
    shutil.rmtree(home, ignore_errors=True)
    settings = driver_settings(machine.driver.version, machine.driver, machine.gpus, home / "cache")
    folders = [home / "lib"]
    for part in machine.driver.parts:
        install_library(folders[0], part, settings | fault_settings(machine.driver.faults))
    if foreign_jit:
        folders.insert(0, home / "foreign")
        install_library(folders[0], "jit", {"version": foreign_jit})
    return {"LD_LIBRARY_PATH": ":".join(map(str, folders))}
