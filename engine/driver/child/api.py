"""The CUDA driver API: through cuda-bindings, and through ctypes where the bindings cannot serve.

The bindings cannot load a CUDA 11 driver or the toolkit's stub, and there are none for musl. They also take as long to
import as `cuInit` takes to run, so that call is made with ctypes while they load.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import re
import sys
import threading
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .events import Failed, report

_NAME_SIZE = 256
_NOT_FOUND = 500

# The exported symbol of each call, and the types of the results that it writes through its leading arguments.
_CALLS: dict[str, tuple[str, tuple[Any, ...]]] = {
    "cuDriverGetVersion": ("cuDriverGetVersion", (c_int,)),
    "cuInit": ("cuInit", ()),
    "cuDeviceGetCount": ("cuDeviceGetCount", (c_int,)),
    "cuDeviceGet": ("cuDeviceGet", (c_int,)),
    "cuDeviceGetAttribute": ("cuDeviceGetAttribute", (c_int,)),
    "cuDeviceGetName": ("cuDeviceGetName", (ctypes.c_char * _NAME_SIZE,)),
    "cuDeviceGetUuid": ("cuDeviceGetUuid", (ctypes.c_char * 16,)),
    "cuDeviceTotalMem": ("cuDeviceTotalMem_v2", (c_size_t,)),
    "cuDeviceCanAccessPeer": ("cuDeviceCanAccessPeer", (c_int,)),
    "cuDevicePrimaryCtxRetain": ("cuDevicePrimaryCtxRetain", (c_void_p,)),
    "cuCtxSetCurrent": ("cuCtxSetCurrent", ()),
    "cuCtxEnablePeerAccess": ("cuCtxEnablePeerAccess", ()),
    "cuCtxSynchronize": ("cuCtxSynchronize", ()),
    "cuMemGetInfo": ("cuMemGetInfo_v2", (c_size_t, c_size_t)),
    "cuMemAlloc": ("cuMemAlloc_v2", (c_uint64,)),
    "cuMemcpyHtoD": ("cuMemcpyHtoD_v2", ()),
    "cuMemcpyDtoH": ("cuMemcpyDtoH_v2", ()),
    "cuMemcpyPeer": ("cuMemcpyPeer", ()),
    "cuModuleLoadData": ("cuModuleLoadData", (c_void_p,)),
    "cuModuleUnload": ("cuModuleUnload", ()),
    "cuModuleGetFunction": ("cuModuleGetFunction", (c_void_p,)),
    "cuLaunchKernel": ("cuLaunchKernel", ()),
}


def open_library(name: str) -> ctypes.CDLL:
    """By bare name and the system's ordinary search, as an engine gets it."""
    try:
        return ctypes.CDLL(name, winmode=0)
    except OSError as error:
        raise Failed("error", detail=str(error)) from error


class Driver:
    """Arguments and results are plain integers and bytes, whichever way a call goes."""

    def __init__(self) -> None:
        self._library = open_library("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        self._bindings: Any = None
        self._importing = threading.Thread(target=self._import_bindings, daemon=True)
        # Or the import would hold up this thread for 5 ms after each of its calls.
        sys.setswitchinterval(1e-4)
        self._importing.start()

    def _import_bindings(self) -> None:
        with contextlib.suppress(Exception):
            self._bindings = importlib.import_module("cuda.bindings.driver")

    @property
    def interface(self) -> str:
        return "cuda-bindings" if self._bindings else "ctypes"

    def call(self, name: str, *arguments: int | bytes) -> Any:
        """The call's first result, if it has one. Raises Failed unless the driver says success."""
        report(call=name)
        early = name in ("cuDriverGetVersion", "cuInit") and hasattr(self._library, name)
        status, *results = (None if early else self._bound(name, arguments)) or self._direct(name, arguments)
        if status:
            raise Failed("error", call=name, status=int(status))
        if not results:
            return None
        return results[0] if isinstance(results[0], bytes) else int(results[0])

    def ask(self, name: str, *arguments: int) -> Any:
        """An optional query: None where the driver lacks or refuses it."""
        try:
            return self.call(name, *arguments)
        except Failed:
            return None

    def name_of(self, device: int) -> str:
        name: bytes = self.ask("cuDeviceGetName", _NAME_SIZE, device) or b""
        return name.partition(b"\0")[0].decode(errors="replace").strip()

    def _bound(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self._importing.join()
        bindings = self._bindings
        if bindings is None:
            return None
        if name == "cuDeviceGetAttribute":
            arguments = (bindings.CUdevice_attribute(arguments[0]), arguments[1])
        try:
            status, *results = getattr(bindings, name)(*arguments)
        except ValueError as error:
            # The driver is newer than the bindings, and gave a status that they have no name for.
            unknown = re.match(r"(\d+) is not a valid CUresult", str(error))
            if not unknown:
                raise
            return (int(unknown[1]),)
        except RuntimeError:
            # The bindings found no such function, so nothing was called. If it is one that every driver has, they
            # cannot work with this driver at all.
            if name == "cuDeviceGetCount":
                self._bindings = None
            return None
        if name == "cuDeviceGetUuid" and not status:
            results = [bytes(results[0].bytes)]
        return (status, *results)

    def _direct(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        symbol, result_types = _CALLS[name]
        function = getattr(self._library, symbol, None)
        if function is None:
            return (_NOT_FOUND,)
        results = [kind() for kind in result_types]
        # On every 64-bit ABI, an int, a size and a pointer travel in the same 64-bit slot.
        words = [c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
        try:
            status = function(*map(ctypes.byref, results), *words)
        except OSError as error:
            # On Windows, ctypes turns a crash into an exception.
            raise Failed("crash", call=name, detail=str(error)) from error
        return (status, *(bytes(r) if isinstance(r, ctypes.Array) else r.value or 0 for r in results))
