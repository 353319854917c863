"""Steps 1 to 6 on a real GPU, with a real CUDA llama-server from a local signed feed.

DOCTOR_TEST_CUDA_PACKAGE  the engine's archive (see scripts/cut_to_ptx.py); without it, the bundled feed is used
DOCTOR_TEST_MODEL         a chat model's GGUF; without it, the tiny model is served
"""

import os
import signal

import pytest

from engine.proving import tiny
from tests.gpu.test_planted_faults import plant_550
from tests.support.ports import spare_port
from tests.support.serving import chat, leftovers

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]


@pytest.fixture
def feed_flags(cli, tmp_path):
    if not (archive := os.environ.get("DOCTOR_TEST_CUDA_PACKAGE")):
        return []
    folder, keys = tmp_path / "feed", ["--keys", tmp_path / "keys"]
    for command in (
        ["init", folder, *keys],
        ["publish", folder, os.path.abspath(archive), *keys, "--engine", "llama.cpp", "--version", "7700"],
        ["add", "local", folder, "--root", folder / "root.json"],
    ):
        done = cli("feed", *command)
        assert done.code == 0, done
    return ["--feed", "local"]


def test_setup_proves_the_engine_and_serves_from_the_gpu(cli, tmp_path, doctor_home, feed_flags, jit_550):
    model = os.environ.get("DOCTOR_TEST_MODEL")
    if not model:
        tiny.write_tiny_model(tmp_path / "tiny.gguf")
    arguments = ["--model", os.path.abspath(model) if model else "tiny.gguf", "--port", spare_port()]

    def answers(report):
        url = report["endpoint"]["url"]
        if model:
            return "Paris" in chat(url, "What is the capital of France?", max_tokens=20)
        return chat(url, tiny.PROMPT, max_tokens=tiny.TOKENS).strip() == tiny.expected_answer()

    with cli.started("setup", "--family", "smollm", *feed_flags, *arguments, "--yes", "--json") as setup:
        report = setup.report(seconds=1500)
        print(setup.result.err)
        steps = {step["step"]: step["text"] for step in report["steps"]}
        assert report["selected"]["backend"] == "cuda"
        assert "the package's own code loaded" in steps["smoke"]
        assert "offloaded 5/5 layers" in steps["prove"]
        assert "layers to GPU" in steps["start"]
        assert ("precompile" in steps) == (report["selected"]["verdict"] == "jit")
        assert answers(report)
        assert setup.stop(signal.SIGINT).code == 0
    assert leftovers(doctor_home) == []

    # Again, with another driver's JIT first on the path: serve applies the cure, and says so.
    (tmp_path / "planted").mkdir()
    with cli.started("serve", "--json", env=plant_550(tmp_path / "planted", jit_550)) as serve:
        report = serve.report()
        print(serve.result.err)
        assert [(each["id"], each["fix"]["verified"]) for each in report["findings"]] == [("jit.mismatch", True)]
        assert answers(report)
        assert serve.stop(signal.SIGTERM).code == 0
    assert leftovers(doctor_home) == []

    hidden = cli("serve", "--json", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (hidden.code, hidden.errors) == (1, ["device.hidden"])
