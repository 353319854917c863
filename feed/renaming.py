"""The rename that puts finished work in its place."""

import sys
import time
from pathlib import Path

_PATIENCE = 10.0  # seconds


def rename(source: Path, destination: Path) -> Path:
    """Like `Path.replace`. Windows refuses while any program has a file open, as virus scanners do with new ones."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return source.replace(destination)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
