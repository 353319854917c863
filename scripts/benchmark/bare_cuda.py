"""The floor for `doctor check`: start the driver, compile the smoke kernel's PTX, run it, and compare every output."""

import ctypes
import os
import sys

COUNT = 1024
cuda = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} gave {status}")


def make(name: str, *arguments: object) -> ctypes.c_uint64:
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result


with open(sys.argv[1], "rb") as source:
    ptx = source.read()
call("cuInit", 0)
for device in range(make("cuDeviceGetCount").value):
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", device))
    kernel = make("cuModuleGetFunction", make("cuModuleLoadData", ptx), b"smoke")
    size = ctypes.c_size_t(4 * COUNT)
    numbers, answers = ((ctypes.c_uint32 * COUNT).from_buffer_copy(os.urandom(size.value)) for _ in range(2))
    given, taken = make("cuMemAlloc_v2", size), make("cuMemAlloc_v2", size)
    call("cuMemcpyHtoD_v2", given, numbers, size)
    pointers = (ctypes.c_void_p * 2)(ctypes.addressof(given), ctypes.addressof(taken))
    call("cuLaunchKernel", kernel, 4, 1, 1, COUNT // 4, 1, 1, 0, None, pointers, None)
    call("cuMemcpyDtoH_v2", answers, taken, size)
    if list(answers) != [(number * 1664525 + index) % 2**32 for index, number in enumerate(numbers)]:
        sys.exit("wrong result")
