"""The macOS branches of the code, run on Linux under the name of a Mac. No part of macOS itself takes part."""

import ctypes.util
import json
import signal
import sys
import tarfile
from pathlib import Path

import pytest

from engine.proving.tiny import write_tiny_model
from tests.support.feeds import Feed
from tests.support.materials import FIXTURES
from tests.support.ports import spare_port
from tests.support.stand_in_engine import engine_runs, stand_in_package

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or bool(ctypes.util.find_library("cuda")), reason="needs Linux without an NVIDIA driver"
)

MAC = {"PYTHONPATH": str(Path(__file__).with_name("mac"))}


def test_check_finds_no_cuda_and_no_error(cli, tmp_path):
    saved = tmp_path / "mac.json"
    check = cli("check", "--json", "--save", saved, env=MAC)
    [finding] = check.json["findings"]
    assert (check.code, finding["id"], finding["severity"]) == (0, "gpu.none", "info")
    assert "macOS" in finding["summary"]

    # A Mac's loader has its own words for a library that is not there.
    snapshot = json.loads(saved.read_text())
    assert snapshot["host"]["platform"] == "macos-aarch64"
    for probe, name in (("cuda", "libcuda.so.1"), ("nvml", "libnvidia-ml.so.1")):
        snapshot[probe]["fault"]["detail"] = f"dlopen({name}, 0x0006): tried: '{name}' (no such file)"
    saved.write_text(json.dumps(snapshot))
    assert cli("check", "--json", "--from", saved).json["findings"] == [finding]


def test_run_passes_the_exit_code_on(cli):
    assert cli("run", "--", "sh", "-c", "exit 7", env=MAC).code == 7


def test_a_metal_build_is_chosen_planned_for_the_gpu_and_started_with_a_macs_loader_variable(cli, tmp_path):
    archive, model = tmp_path / "llama-macos.tar.gz", tmp_path / "tiny.gguf"
    with tarfile.open(stand_in_package(tmp_path, archs=["sm_89"])) as linux, tarfile.open(archive, "w:gz") as mac:
        mac.addfile(linux.getmember("bin/llama-server"), linux.extractfile("bin/llama-server"))
        mac.add(FIXTURES / "binaries/libggml-metal.dylib", "lib/libggml-metal.dylib")
    feed = Feed(tmp_path)
    feed.publish(archive)
    feed.add()
    write_tiny_model(model)

    with cli.started("setup", "--model", model, "--yes", "--port", spare_port(), "--json", env=MAC) as setup:
        report = setup.report()
        assert setup.stop(signal.SIGINT).code == 0
    assert (report["selected"]["backend"], report["plan"]["memory"]["kind"]) == ("metal", "gpu")
    assert report["answer"]["text"] == "It is Paris."
    env = engine_runs(tmp_path)[-1]["env"]
    assert "DYLD_LIBRARY_PATH" not in env
    assert env["DYLD_FALLBACK_LIBRARY_PATH"].endswith("/lib")
