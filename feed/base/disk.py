"""Free disk space, and the refusal of work that would not fit."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from feed.base.failures import Failure
from feed.base.findings import Finding, Fix
from feed.base.text import size


def free_space(place: Path) -> int:
    """Bytes free on the disk that holds `place`, or will."""
    return shutil.disk_usage(_nearest_existing(place)).free


def require_space(what: str, needs: Mapping[Path, int]) -> None:
    if lack := lack_of_space(what, needs):
        raise Failure.of(lack)


def lack_of_space(what: str, needs: Mapping[Path, int]) -> Finding | None:
    """None if each folder has room for its bytes. Folders on one disk share its room."""
    by_disk: dict[int, dict[Path, int]] = {}
    for folder, count in needs.items():
        by_disk.setdefault(_nearest_existing(folder).stat().st_dev, {})[folder] = count
    for shared in by_disk.values():
        if sum(shared.values()) > (free := free_space(next(iter(shared)))):
            return Finding(
                "memory.disk",
                "error",
                f"{what} needs {size(sum(shared.values()))} of disk, and {size(free)} is free.",
                evidence=tuple(f"{size(count)} in {folder}" for folder, count in shared.items()),
                fix=Fix("Free some space, choose a smaller model, or point HF_HOME and DOCTOR_HOME at a larger disk."),
            )
    return None


def require_executable(place: Path) -> None:
    """Refuse a folder for programs on a disk that is mounted to run none."""
    if sys.platform == "linux" and os.statvfs(_nearest_existing(place)).f_flag & os.ST_NOEXEC:
        raise Failure(
            "state.unwritable",
            f"No program can run from {place}: its file system is mounted noexec.",
            "Point DOCTOR_HOME at a folder on another disk, or mount this one without noexec.",
        )


def _nearest_existing(place: Path) -> Path:
    return next(path for path in (place, *place.parents) if os.path.exists(path))
