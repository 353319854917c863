"""What an engine can get out of the CPU: the cores that it may use, and how fast they read memory.

The bandwidth is measured, which takes a fraction of a second. `doctor check` never asks for it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
from msgspec import Struct
from msgspec.structs import replace

from doctor.evidence.system.reading import number, text
from engine.models.numerics import one_blas_thread
from feed.base.documents import Format
from feed.base.failures import Failure
from feed.base.files import home
from feed.hardware.target import Target

_BYTES_A_THREAD = 64 << 20
_LEAST_BYTES, _MOST_BYTES = 256 << 20, 2 << 30
"""The least is more than the caches that a few cores can reach."""
_CACHES_READ = 8
"""Where RAM is free, this many times the largest cache is read. On a server that alone can hold hundreds of MB."""
_PASSES = 3
# An engine also unpacks and multiplies what it reads. It gets this share of what all cores read together, or, where
# the cores are too few to fill the bus, this share of what each reads alone.
_BUS_SHARE, _CORE_SHARE = 0.7, 0.5
_KEPT_SECONDS, _KEPT_IF_BUSY_SECONDS = 30 * 86400, 600


class Reading(Struct, frozen=True, kw_only=True):
    """Bytes a second. This is a stored format."""

    schema: int = 1
    machine: str
    until: float
    """When it is to be taken again."""
    one_core: int
    all_cores: int


READING = Format(Reading, "bandwidth reading", 10_000)


def with_processor(target: Target) -> Target:
    """This machine's `target`, with its core limit and bandwidth filled in."""
    whole = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cores = min(whole, usable_cores() or whole)
    reading = _reading(cores, target)
    bandwidth = reading and int(min(reading.all_cores * _BUS_SHARE, reading.one_core * cores * _CORE_SHARE))
    return replace(target, core_limit=cores if cores < whole else None, ram_bandwidth=bandwidth or None)


def usable_cores(root: str = "") -> int | None:
    """The fewer of the physical cores in this process's affinity and the whole ones in its cgroup's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    topology = f"{root}/sys/devices/system/cpu/cpu{{}}/topology/thread_siblings_list"
    cores = len({text(topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    return max(1, min([cores, *_quotas(root)]))


def _quotas(root: str) -> list[int]:
    """Of this process's cgroup and each one above it. Threads beyond a quota stall, and all the others wait."""
    found = []
    for line in text(f"{root}/proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, group = line.partition(":")[2].partition(":")
        parts = [part for part in group.split("/") if part]
        for inner in ("/".join(parts[:depth]) for depth in range(len(parts) + 1)):
            if not controllers:
                quota, _, period = text(f"{root}/sys/fs/cgroup/{inner}/cpu.max").partition(" ")
            elif "cpu" in controllers.split(","):
                folder = f"{root}/sys/fs/cgroup/cpu/{inner}"
                quota, period = text(f"{folder}/cpu.cfs_quota_us"), text(f"{folder}/cpu.cfs_period_us")
            else:
                break
            if (allowed := number(quota) or 0) > 0 and (each := number(period)):
                found.append(allowed // each)
    return found


def _reading(cores: int, target: Target) -> Reading | None:
    """Remembered in the tool's home, where there is one yet, until the machine changes or a month has passed."""
    path, machine = home() / "bandwidth.json", f"{target.platform}, {cores} cores, {(target.ram or 0) >> 30} GiB"
    known = None
    with contextlib.suppress(Failure, OSError):
        known = READING.read(path)
    if known and known.machine == machine and 0 < known.until - time.time() <= _KEPT_SECONDS and known.one_core > 0:
        return known
    if not (size := bytes_to_read(cores, target.ram_free)):
        return None
    try:
        one_core, all_cores, busy = _measure(cores, size)
    except (MemoryError, RuntimeError):
        return None
    until = time.time() + (_KEPT_IF_BUSY_SECONDS if busy else _KEPT_SECONDS)
    reading = Reading(machine=machine, until=until, one_core=one_core, all_cores=all_cores)
    with contextlib.suppress(Failure, OSError):
        # A file of that name that is no reading is somebody else's.
        if known or (home().is_dir() and not os.path.lexists(path)):
            READING.write(path, reading)
    return reading


def bytes_to_read(cores: int, ram_free: int | None, root: str = "") -> int | None:
    """Enough that they come from RAM and not from a cache, in at most a quarter of what is free."""
    least = min(max(cores * _BYTES_A_THREAD, _LEAST_BYTES), _MOST_BYTES)
    if ram_free is None:
        return least
    cache_kib = number(text(f"{root}/sys/devices/system/cpu/cpu0/cache/index3/size").removesuffix("K")) or 0
    size = min(max(least, (cache_kib << 10) * _CACHES_READ), 2 * _MOST_BYTES, ram_free // 4)
    return size if size >= least else None


def _measure(cores: int, size: int) -> tuple[int, int, bool]:
    """How fast one thread and `cores` of them read memory, and whether other programs kept them waiting."""
    with one_blas_thread():
        import numpy as np

    with ThreadPoolExecutor(cores) as threads:
        parts = list(threads.map(lambda _: np.ones(size // cores // 4, np.int32), range(cores)))
        passes = [_timed(lambda: list(threads.map(np.max, parts))) for _ in range(_PASSES)]
    # In this order, each part has left the caches since it was last read.
    alone = min(_unhindered(*_timed(part.max), 1) for part in (parts * _PASSES)[:_PASSES])
    # Other programs can only slow a pass, so the quickest counts.
    seconds, worked = min(passes)
    together = _unhindered(seconds, worked, cores)
    return int(size / cores / alone), int(size / together), together < seconds


def _unhindered(seconds: float, worked: float, threads: int) -> float:
    """Where the threads mostly waited for a core, the time that they had one. Windows counts that too coarsely."""
    waited = 0 < worked < 0.6 * threads * seconds and sys.platform != "win32"
    return worked / threads if waited else seconds


def _timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and on all cores together."""
    began, worked = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - began, time.process_time() - worked
