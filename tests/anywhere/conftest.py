import sys

import pytest

from tests.anywhere.tools import uv
from tests.support.materials import ROOT


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from the source distribution, so a file that either of them lacks is missed."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", ROOT, "--python", sys.executable, "--out-dir", folder)
    return next(folder.glob("*.whl"))
