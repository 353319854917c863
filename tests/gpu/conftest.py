"""Tests on a real NVIDIA GPU. They skip without one, and fail instead under --require-gpu.

A machine without a network can be given its materials by these variables:

DOCTOR_TEST_JIT_550       a folder with Debian's libnvidia-ptxjitcompiler.so.550.*
DOCTOR_TEST_STUBS         a folder with the CUDA toolkit's stub libcuda.so
DOCTOR_TEST_LLAMA_SERVER  a CUDA llama-server that has only PTX for this GPU (never downloaded)
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The product has no say in whether its own tests run.
_COUNT = """
import ctypes
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


@functools.cache
def _count():
    return int(subprocess.run([sys.executable, "-c", _COUNT], capture_output=True, timeout=120).stdout or 0)


def _lacking(config, what):
    if config.getoption("--require-gpu"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


@pytest.fixture(autouse=True)
def gpu_count(request):
    return _count() or _lacking(request.config, "an NVIDIA GPU")


@pytest.fixture
def jit_550():
    if folder := os.environ.get("DOCTOR_TEST_JIT_550"):
        return next(Path(folder).absolute().glob("libnvidia-ptxjitcompiler.so.550*"))
    from tests.support.lab.real import debian_driver

    return next(debian_driver(550).glob("libnvidia-ptxjitcompiler.so.550*"))


@pytest.fixture
def stub():
    if folder := os.environ.get("DOCTOR_TEST_STUBS"):
        return Path(folder).absolute() / "libcuda.so"
    from tests.support.lab.real import toolkit_stub

    return toolkit_stub()


@pytest.fixture
def llama_server(request):
    path = os.environ.get("DOCTOR_TEST_LLAMA_SERVER") or _lacking(request.config, "DOCTOR_TEST_LLAMA_SERVER")
    return Path(path).absolute()
