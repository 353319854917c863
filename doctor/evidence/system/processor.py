"""What an engine can get out of the CPU: the cores that it may use, and how fast they read memory.

The bandwidth is measured, which takes a fraction of a second. `doctor check` never asks for it.
"""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
from msgspec import Struct
from msgspec.structs import replace

from doctor.evidence.system.cores import usable_cores
from engine.models.numerics import one_blas_thread
from feed.base.documents import Format
from feed.base.failures import Failure
from feed.base.files import home
from feed.hardware.target import Target

_BYTES_A_THREAD = 64 << 20
_LEAST_BYTES, _MOST_BYTES = 256 << 20, 2 << 30
"""The least is more than the caches that a few cores can reach."""
_PASSES = 3
# An engine also unpacks and multiplies what it reads. It gets this share of what the cores can read or, where they are
# too few or too slow to fill the bus, this many times what they can read, widen and add up.
_BUS_SHARE, _ADDING_SHARE = 0.7, 1.15
_KEPT_SECONDS, _KEPT_IF_BUSY_SECONDS = 30 * 86400, 600


class Reading(Struct, frozen=True, kw_only=True):
    """Bytes a second. This is a stored format."""

    schema: int = 1
    machine: str
    until: float
    """When it is to be taken again."""
    all_cores: int
    adding: int = 0
    """All cores again, with arithmetic on what they read. A reading without it is taken anew."""


READING = Format(Reading, "bandwidth reading", 10_000)


def with_processor(target: Target) -> Target:
    """This machine's `target`, with its core limit and bandwidth filled in."""
    whole = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cores = min(whole, usable_cores() or whole)
    reading = _reading(cores, target)
    bandwidth = reading and int(min(reading.all_cores * _BUS_SHARE, reading.adding * _ADDING_SHARE))
    return replace(target, core_limit=cores if cores < whole else None, ram_bandwidth=bandwidth or None)


def _reading(cores: int, target: Target) -> Reading | None:
    """Remembered in the tool's home, where there is one yet, until the machine changes or a month has passed."""
    path, machine = home() / "bandwidth.json", f"{target.platform}, {cores} cores, {(target.ram or 0) >> 30} GiB"
    known = None
    with contextlib.suppress(Failure, OSError):
        known = READING.read(path)
    if known and known.machine == machine and 0 < known.until - time.time() <= _KEPT_SECONDS and known.adding > 0:
        return known
    size = min(max(cores * _BYTES_A_THREAD, _LEAST_BYTES), _MOST_BYTES)
    if target.ram_free is not None and size > target.ram_free // 4:
        return None
    try:
        all_cores, adding, busy = _measure(cores, size)
    except (MemoryError, RuntimeError):
        return None
    until = time.time() + (_KEPT_IF_BUSY_SECONDS if busy else _KEPT_SECONDS)
    reading = Reading(machine=machine, until=until, all_cores=all_cores, adding=adding)
    with contextlib.suppress(Failure, OSError):
        # A file of that name that is no reading is somebody else's.
        if known or (home().is_dir() and not os.path.lexists(path)):
            READING.write(path, reading)
    return reading


def _measure(cores: int, size: int) -> tuple[int, int, bool]:
    """How fast `cores` threads read memory, and add it up, and whether other programs kept them waiting."""
    with one_blas_thread():
        import numpy as np

    with ThreadPoolExecutor(cores) as threads:
        parts = list(threads.map(lambda _: np.ones(size // cores // 4, np.int32), range(cores)))
        (reading, busy), (adding, still_busy) = (
            statistics.median_low(_timed(threads.map, work, parts) for _ in range(_PASSES))
            for work in (np.max, partial(np.sum, dtype=np.int64))
        )
    return int(size / reading), int(size / adding), busy or still_busy


def _timed(each: Callable[..., Iterable[object]], work: object, parts: Sequence[object]) -> tuple[float, bool]:
    """Seconds, and whether the threads mostly waited for a core. Then it is the time that they had one."""
    began, worked = time.perf_counter(), time.process_time()
    list(each(work, parts))
    seconds, had = time.perf_counter() - began, (time.process_time() - worked) / len(parts)
    # Windows counts a process's time too coarsely.
    waited = 0 < had < 0.6 * seconds and sys.platform != "win32"
    return (had if waited else seconds), waited
