"""Runs a command, and writes its seconds, CPU seconds and peak bytes to a file: stopwatch.py FILE COMMAND...

Linux counts a parent's memory into the peak of a child that it starts, so the parent has to be this small process.
"""

import os
import sys
import time

began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as figures:
    print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=figures)
sys.exit(os.waitstatus_to_exitcode(status))
