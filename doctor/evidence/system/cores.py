"""How much of the CPU a process may use."""

import contextlib
import os
import sys
from collections.abc import Mapping

from doctor.evidence.system.reading import names, number, text

_PINNING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}


def usable_cores(root: str = "") -> int | None:
    """The fewer of the physical cores in this process's affinity and the whole ones in its cgroup's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    topology = f"{root}/sys/devices/system/cpu/cpu{{}}/topology/thread_siblings_list"
    cores = len({text(topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    return max(1, min([cores, *_quotas(root)]))


def cpus_of(pid: int, env: Mapping[str, str]) -> int | None:
    """How many threads another process can run at once: by its threads' affinities, and by its cgroup's quota."""
    if sys.platform != "linux":
        return os.cpu_count()
    allowed: set[int] = set()
    for thread in names(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError):
            allowed |= os.sched_getaffinity(int(thread))
    # OpenMP then pins each thread to a CPU of its own, and the workers may not exist yet.
    count = os.cpu_count() if _PINNING & env.keys() else len(allowed)
    return max(1, min([count, *_quotas("", str(pid))])) if count else None


def _quotas(root: str, pid: str = "self") -> list[int]:
    """Of the process's cgroup and each one above it. Threads beyond a quota stall, and all the others wait."""
    found = []
    for line in text(f"{root}/proc/{pid}/cgroup").splitlines() or ["0::/"]:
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
