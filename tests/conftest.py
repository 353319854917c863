import os
import signal
import sys
import time

import pytest
from hypothesis import settings
from msgspec.structs import replace

from doctor.evidence.system import processor
from doctor.evidence.system.host import probe_host
from feed.hardware.target import Target
from tests.support.cli import Cli
from tests.support.forks import serving_forks
from tests.support.materials import need
from tests.support.upstream import serve_upstream

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# No test asks the real GitHub or Sigstore. The commands, simulated machines and wine that tests start inherit this.
os.environ["DOCTOR_UPSTREAM"] = "off"
# Nor does `check` look at the engines of other tests, or of whoever runs these. test_apps.py has a namespace for that.
os.environ["DOCTOR_APPS"] = "off"

# A run under nohup or `&` inherits these as ignored, and would hand that down to every command that a test signals.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, rather than skip, GPU tests without a GPU")


@pytest.fixture(autouse=True)
def doctor_home(tmp_path, monkeypatch):
    """Every test has its own DOCTOR_HOME, with a space and a non-ASCII letter in its name."""
    home = tmp_path / "doctor hömé"
    monkeypatch.setenv("DOCTOR_HOME", str(home))
    return home


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture(scope="session")
def forks():
    need(sys.platform == "linux", "Linux")
    with serving_forks() as forks:
        yield forks


@pytest.fixture(scope="session")
def bandwidth(tmp_path_factory):
    """This machine's reading, good for the whole run."""
    home, host = tmp_path_factory.mktemp("bandwidth"), probe_host()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCTOR_HOME", str(home))
        processor.with_processor(Target(platform=host.platform, ram=host.ram_limit or host.ram))
    return replace(processor.READING.read(home / "bandwidth.json"), until=time.time() + 86400)


@pytest.fixture
def measured_home(doctor_home, bandwidth):
    """The home remembers the RAM's speed, which is a quarter of the work of a first `setup`."""
    doctor_home.mkdir(exist_ok=True)
    processor.READING.write(doctor_home / "bandwidth.json", bandwidth)


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """The upstream feed is on, at a stand-in that has no release yet."""
    with serve_upstream(tmp_path) as stand_in:
        for name, value in stand_in.env.items():
            monkeypatch.setenv(name, value)
        yield stand_in
