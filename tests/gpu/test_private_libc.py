"""`setup` proves and serves a CUDA build under the private C library, which must find the host's driver.

DOCTOR_TEST_CURRENT_CUDA  the archive of a current CUDA build, in upstream's layout; cudart and cuBLAS are the host's
DOCTOR_TEST_GLIBC         a flat folder with glibc's loader and libraries, libstdc++, libgcc_s and libgomp, by soname

The host's own glibc may be new enough for the build. So the feed declares a glibc of 2.99, for the build and for those
libraries, and selection does the rest.
"""

import json
import os
import re
import signal
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from engine.proving import tiny
from feed.catalog.packages import Supplement
from feed.publish.changes import keep_file
from feed.sources.local import describe_file
from tests.gpu.conftest import _lacking
from tests.support.feeds import Feed
from tests.support.ports import spare_port
from tests.support.serving import chat, leftovers
from tests.support.upstream import flat_archive

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

DECLARED = "2.99"


def add_feed(scratch, build, glibc):
    feed = Feed(scratch)
    package = feed.publish(build, version="b1")
    archive = flat_archive(scratch / "glibc.tar.gz", sorted(glibc.iterdir()), "libc")
    libraries = {path.name: f"llama-libc/{path.name}" for path in glibc.iterdir()}
    supplement = Supplement(
        name="glibc",
        version=DECLARED,
        platform=package.needs.platform,
        files=(keep_file(feed.folder, describe_file(archive), str(archive)),),
        libraries=libraries,
        loader=next(name for name in libraries if name.startswith("ld-linux")),
    )
    package = replace(package, needs=replace(package.needs, glibc=DECLARED))
    with feed.opened() as repository:
        repository.publish(replace(repository.catalog, packages=(package,), supplements=(supplement,)))
    feed.add()


def serve_privately(cli, scratch, home, build, glibc):
    """The report of `setup`, and the libraries that its server has loaded."""
    add_feed(scratch, build, glibc)
    tiny.write_tiny_model(scratch / "tiny.gguf")
    with cli.started(
        "setup", "--feed", "local", "--model", "tiny.gguf", "--port", spare_port(), "--yes", "--json"
    ) as setup:
        report = setup.report(seconds=500)
        print(setup.result.err, json.dumps(report["selected"]), json.dumps(report["findings"]), sep="\n")
        assert report["endpoint"], report["findings"]
        (engine,) = [each for each in psutil.Process(setup.process.pid).children() if each.name() == "llama-server"]
        maps = Path(f"/proc/{engine.pid}/maps").read_text()
        loaded = {Path(path).name: Path(path) for path in re.findall(r" (/.*\.so[.\d]*)$", maps, re.M)}
        print(*sorted(map(str, loaded.values())), sep="\n")
        assert chat(report["endpoint"]["url"], tiny.PROMPT, max_tokens=tiny.TOKENS).strip() == tiny.expected_answer()
        assert setup.stop(signal.SIGINT).code == 0
    assert report["selected"]["private_libraries"] == [f"glibc {DECLARED}"]
    assert all(loaded[path.name].is_relative_to(home) for path in glibc.iterdir())
    assert leftovers(home) == []
    return report, loaded


def test_a_cuda_build_answers_under_the_private_c_library(request, cli, tmp_path, doctor_home):
    build, glibc = (
        Path(os.environ.get(name) or _lacking(request.config, name)).absolute()
        for name in ("DOCTOR_TEST_CURRENT_CUDA", "DOCTOR_TEST_GLIBC")
    )
    report, loaded = serve_privately(cli, tmp_path, doctor_home, build, glibc)
    assert (report["selected"]["backend"], report["selected"]["verdict"]) == ("cuda", "native")
    assert "offloaded 5/5 layers" in {step["step"]: step["text"] for step in report["steps"]}["prove"]
    (driver,) = [path for name, path in loaded.items() if name.startswith("libcuda.so")]
    assert not driver.is_relative_to(doctor_home)
