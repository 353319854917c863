"""Real material that tests download or build once, and the rule for tools that a machine may lack."""

import os
import shutil
from pathlib import Path

import platformdirs
import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
CACHE = Path(os.environ.get("DOCTOR_TEST_CACHE") or platformdirs.user_cache_path("engine-doctor-tests"))


def need(available, what):
    """Skip where something is missing, unless DOCTOR_TEST_STRICT says that this machine must have it all."""
    if available:
        return
    if os.environ.get("DOCTOR_TEST_STRICT"):
        pytest.fail(f"needs {what}")
    pytest.skip(f"needs {what}")


def cached(name, build):
    """The folder that `build(folder)` filled, kept between runs. Change `name` when `build` changes."""
    folder, done = CACHE / name, CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder
