"""How much of the CPU a process may use."""

import os
import sys

from doctor.evidence.system.reading import number, text


def usable_cores(root: str = "") -> int | None:
    """The fewer of the physical cores in this process's affinity and the whole ones in its cgroup's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    topology = f"{root}/sys/devices/system/cpu/cpu{{}}/topology/thread_siblings_list"
    cores = len({text(topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    return max(1, min([cores, *_quotas(root)]))


def cpus_of(pid: int) -> int | None:
    """How many threads another process can run at once: its affinity, and the whole CPUs in its cgroup's quota."""
    if sys.platform != "linux":
        return os.cpu_count()
    try:
        return max(1, min([len(os.sched_getaffinity(pid)), *_quotas("", str(pid))]))
    except OSError:
        return None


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
