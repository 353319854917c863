"""From a stand-in for llama.cpp's releases, `setup` verifies, proves and serves a current CUDA build.

DOCTOR_TEST_ASSETS  a folder with llama-bN-bin-ubuntu-cuda-V-x64.tar.gz and its cudart archive, under upstream's names
"""

import os
import signal
from pathlib import Path

import psutil
import pytest

from engine.proving import tiny
from tests.gpu.conftest import _lacking
from tests.support.ports import spare_port
from tests.support.serving import chat, leftovers

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


@pytest.fixture
def assets(request):
    folder = Path(os.environ.get("DOCTOR_TEST_ASSETS") or _lacking(request.config, "DOCTOR_TEST_ASSETS"))
    (engine,) = folder.glob("llama-b*-bin-ubuntu-cuda-*-x64.tar.gz")
    return engine, folder / f"cudart-{engine.name}"


def test_setup_proves_and_serves_upstreams_cuda_build(upstream, assets, cli, tmp_path, doctor_home):
    tag = assets[0].name.split("-")[1]
    upstream.publish({path.name: path for path in assets}, tag=tag, only=True)
    tiny.write_tiny_model(tmp_path / "tiny.gguf")
    default = cli("select", "--json").json["selected"]
    print("select, with no option:", default)

    arguments = ("--feed", "upstream", "--model", "tiny.gguf", "--port", spare_port(), "--yes", "--json")
    with cli.started("setup", *arguments) as setup:
        report = setup.report(seconds=300)
        print(setup.result.err)
        assert report["endpoint"], report["findings"]
        answer = chat(report["endpoint"]["url"], tiny.PROMPT, max_tokens=tiny.TOKENS).strip()
        children = psutil.Process(setup.process.pid).children(recursive=True)
        cublas = {part.path for child in children for part in child.memory_maps() if "libcublas" in part.path}
        print(f"answer: {answer!r}", f"cuBLAS: {cublas}", sep="\n")
        assert setup.stop(signal.SIGINT).code == 0

    wanted = {"feed": "upstream", "version": tag[1:], "backend": "cuda", "trust": "signed"}
    assert {key: report["selected"][key] for key in wanted} == wanted
    assert "smoke" in [step["step"] for step in report["steps"]]
    assert answer == tiny.expected_answer()
    assert upstream.asked("attestations") == 1
    assert leftovers(doctor_home) == []
    assert {key: default[key] for key in wanted} == wanted
    assert cublas and all(path.startswith(str(doctor_home)) for path in cublas), "not the runtime archive's cuBLAS"
