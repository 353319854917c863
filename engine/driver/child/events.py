"""The child's reports: marked lines of JSON, on the pipe that also carries whatever the loader and the driver print."""

from __future__ import annotations

import json
import os

MARK = "\x1edriver-child "

# Taken before any driver is loaded, in case it redirects the standard streams.
_pipe = -1


class Failed(Exception):
    """A stage ended badly. The fields are those of `records.Fault`."""

    def __init__(self, kind: str, *, call: str = "", status: int | None = None, detail: str = "") -> None:
        super().__init__(detail or call)
        self.status = status
        self.fields = {"kind": kind, "call": call, "status": status, "detail": detail}


def connect() -> None:
    global _pipe
    _pipe = os.dup(1)


def report(**event: object) -> None:
    os.write(_pipe, f"\n{MARK}{json.dumps(event)}\n".encode())


def begin(stage: str) -> None:
    """Said before the stage runs, so that the parent knows where a crash or a hang happened."""
    report(stage=stage, mapped=mapped())


def mapped() -> list[str]:
    """The GPU libraries in this process now. On glibc the loader's own trace adds those that come and go."""
    if os.name == "nt":
        return _windows_modules()
    try:
        with open("/proc/self/maps", "rb") as maps:
            lines = [line for line in maps if b"/libcuda." in line or b"/libnv" in line]
    except OSError:
        return []
    return sorted({os.fsdecode(line.split(None, 5)[5].rstrip(b"\n")) for line in lines})


def _windows_modules() -> list[str]:
    import ctypes

    kernel32 = getattr(ctypes, "WinDLL")("kernel32")  # noqa: B009 (the name exists only on Windows)
    kernel32.GetModuleHandleW.restype = ctypes.c_void_p
    paths = []
    for name in ("nvcuda.dll", "nvcuda64.dll", "nvml.dll", "nvptxJitCompiler64.dll"):
        module = kernel32.GetModuleHandleW(name)
        path = ctypes.create_unicode_buffer(1024)
        if module and kernel32.GetModuleFileNameW(ctypes.c_void_p(module), path, len(path)):
            paths.append(path.value)
    return paths
