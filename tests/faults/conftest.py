import shutil
import subprocess

import pytest

from tests.doctor.flow.conftest import site, tiny_model
from tests.support.forks import QuickCli
from tests.support.materials import need
from tests.support.web import serve

__all__ = ["site", "tiny_model"]


@pytest.fixture
def cli(tmp_path, forks):
    return QuickCli(tmp_path, forks)


@pytest.fixture
def web(site):
    """The site's feed, reached over HTTP from now on."""
    with serve(site.feed.folder) as web:
        site.feed.add("local", web.url)
        yield web


@pytest.fixture
def namespaces():
    tools = shutil.which("unshare") and shutil.which("nsenter")
    need(tools and subprocess.run(["unshare", "-rmn", "true"]).returncode == 0, "user namespaces")
