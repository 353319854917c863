"""`setup` proves and serves a current llama.cpp on the GPU's own Vulkan driver.

DOCTOR_TEST_VULKAN_PACKAGE  the archive or folder of a Vulkan build (never downloaded)
"""

import json
import os
import signal

import pytest

from engine.proving import tiny
from tests.gpu.conftest import _lacking
from tests.support.ports import spare_port
from tests.support.serving import chat, leftovers

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def test_vulkan_and_cuda_see_the_same_cards(cli, tmp_path, gpu_count):
    check = cli("check", "--json", "--save", "saved.json")
    vulkan = json.loads((tmp_path / "saved.json").read_text())["vulkan"]
    print(json.dumps(vulkan), json.dumps(check.json["target"]["gpus"]), sep="\n")
    nvidia = [gpu for gpu in check.json["target"]["gpus"] if gpu["vendor"] == "nvidia"]
    assert len(nvidia) == gpu_count
    for gpu in nvidia:
        [way] = [way for way in gpu["access"] if way["backend"] == "vulkan"]
        assert way["obstacle"] == ""
        device = vulkan["devices"][int(way["selector"])]
        assert (device["pci"], device["driver_id"]) == (gpu["pci"], 4)
        assert max(heap["size"] for heap in device["heaps"] if heap["local"]) == pytest.approx(gpu["vram"], rel=0.1)


def test_setup_proves_and_serves_on_vulkan(request, cli, tmp_path, doctor_home):
    package = os.environ.get("DOCTOR_TEST_VULKAN_PACKAGE") or _lacking(request.config, "DOCTOR_TEST_VULKAN_PACKAGE")
    tiny.write_tiny_model(tmp_path / "tiny.gguf")
    arguments = ["--package", os.path.abspath(package), "--model", "tiny.gguf", "--port", spare_port()]
    try:
        with cli.started("setup", *arguments, "--allow-unsigned", "--yes", "--json") as setup:
            report = setup.report(seconds=500)
            print(setup.result.err, json.dumps(report["selected"]), json.dumps(report["findings"]), sep="\n")
            assert (report["selected"]["backend"], report["selected"]["verdict"]) == ("vulkan", "jit")
            assert "offloaded 5/5 layers" in {step["step"]: step["text"] for step in report["steps"]}["prove"]
            answer = chat(report["endpoint"]["url"], tiny.PROMPT, max_tokens=tiny.TOKENS)
            assert answer.strip() == tiny.expected_answer()
            assert setup.stop(signal.SIGINT).code == 0
    finally:
        lines = [line for log in sorted(doctor_home.glob("logs/*.log")) for line in log.read_text().splitlines()]
        print(*(line for line in lines if "ulkan" in line), sep="\n")
    assert any("Vulkan0 model buffer" in line for line in lines)
    assert leftovers(doctor_home) == []
