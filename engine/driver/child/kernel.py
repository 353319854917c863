"""Runs the smoke kernel on fresh random input, and compares every output."""

from __future__ import annotations

import ctypes
import os
import struct

from .api import Driver
from .events import Failed

_BLOCKS, _THREADS = 4, 256
_COUNT = _BLOCKS * _THREADS
_WORDS = struct.Struct(f"<{_COUNT}I")
_FOLDER = os.path.dirname(os.path.dirname(__file__))
_FILES = {"jit": "kernel.ptx", "native": "kernel.fatbin"}


def expected(values: tuple[int, ...]) -> list[int]:
    return [(value * 1664525 + index) & 0xFFFFFFFF for index, value in enumerate(values)]


def load(driver: Driver, image: bytes) -> int:
    # The buffer adds the NUL that ends PTX text.
    buffer = ctypes.create_string_buffer(image)
    return int(driver.call("cuModuleLoadData", ctypes.addressof(buffer)))


def upload(driver: Driver, data: bytes) -> int:
    buffer = ctypes.create_string_buffer(data)
    address = int(driver.call("cuMemAlloc", len(data)))
    driver.call("cuMemcpyHtoD", address, ctypes.addressof(buffer), len(data))
    return address


def download(driver: Driver, address: int, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    driver.call("cuMemcpyDtoH", ctypes.addressof(buffer), address, size)
    return buffer.raw


def run(driver: Driver, form: str) -> None:
    """`form` is `jit` for the PTX text, or `native` for its machine code."""
    with open(os.path.join(_FOLDER, _FILES[form]), "rb") as source:
        module = load(driver, source.read())
    function = driver.call("cuModuleGetFunction", module, b"smoke")
    data = os.urandom(_WORDS.size)
    # The output starts as noise, so that neither an idle kernel nor a stale buffer can pass.
    arguments = [ctypes.c_uint64(upload(driver, content)) for content in (data, os.urandom(_WORDS.size))]
    pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, arguments))
    driver.call("cuLaunchKernel", function, _BLOCKS, 1, 1, _THREADS, 1, 1, 0, 0, ctypes.addressof(pointers), 0)
    driver.call("cuCtxSynchronize")
    answers = _WORDS.unpack(download(driver, arguments[1].value, _WORDS.size))
    wanted = expected(_WORDS.unpack(data))
    wrong = [index for index in range(_COUNT) if answers[index] != wanted[index]]
    if wrong:
        first = wrong[0]
        raise Failed(
            "wrong",
            detail=f"{len(wrong)} of {_COUNT} outputs are wrong; "
            f"number {first} is {answers[first]:#010x}, and should be {wanted[first]:#010x}",
        )
