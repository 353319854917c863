"""Makes Python on Linux pass for Python on an Apple silicon Mac, and takes away what a Mac lacks."""

import os
import platform
import signal
import sys

# These choose their native code by the platform's name, so they must do so first.
import psutil
import requests  # noqa: F401

sys.platform = "darwin"
os.uname = lambda: os.uname_result(("Darwin", "mac", "24.0.0", "Darwin Kernel Version 24.0.0", "arm64"))
platform.mac_ver = lambda: ("15.0", ("", "", ""), "arm64")
del psutil.Process.cpu_affinity, signal.sigtimedwait, signal.sigwaitinfo
for name in ("sched_getaffinity", "posix_fallocate", "posix_fadvise", "fdatasync", "getxattr", "pidfd_open", "pipe2"):
    delattr(os, name)
