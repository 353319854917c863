"""A small CUDA program: loads the image in the file given on each GPU, and runs the smoke kernel in it.

It prints what each GPU made of the numbers 0 to 63, or the call that failed. It shares no code with the product.
"""

import ctypes
import json
import sys
from pathlib import Path

cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        print(json.dumps({"call": name, "status": status}))
        sys.exit(1)


def make(name, *arguments):
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result


def run(device, image):
    name, numbers, size = ctypes.create_string_buffer(96), (ctypes.c_uint32 * 64)(*range(64)), ctypes.c_size_t(256)
    call("cuDeviceGetName", name, len(name), device)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", device))
    kernel = make("cuModuleGetFunction", make("cuModuleLoadData", image), b"smoke")
    source, result = make("cuMemAlloc_v2", size), make("cuMemAlloc_v2", size)
    call("cuMemcpyHtoD_v2", source, numbers, size)
    arguments = (ctypes.c_void_p * 2)(ctypes.addressof(source), ctypes.addressof(result))
    call("cuLaunchKernel", kernel, 2, 1, 1, 32, 1, 1, 0, None, arguments, None)
    call("cuMemcpyDtoH_v2", numbers, result, size)
    return {"name": name.value.decode(), "output": list(numbers)}


call("cuInit", 0)
results = [run(device, Path(sys.argv[1]).read_bytes()) for device in range(make("cuDeviceGetCount").value)]
print(json.dumps({"status": 0, "gpus": results}))
