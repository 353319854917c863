"""Vulkan through the real command line: Mesa's software driver with the real bundled llama.cpp, and broken drivers."""

import json
import signal
import subprocess

import pytest

from engine.driver.vulkan import list_vulkan_devices
from engine.proving import tiny
from tests.support.engines import preload
from tests.support.lab import stand_in_driver
from tests.support.ports import spare_port
from tests.support.serving import chat, leftovers
from tests.support.vulkan import lavapipe


@pytest.fixture
def software(tmp_path):
    # A driver with no card keeps a developer's own GPU out of it.
    return stand_in_driver(tmp_path, []) | {"VK_DRIVER_FILES": str(lavapipe())}


@pytest.mark.real
@pytest.mark.timeout(900)
def test_setup_proves_and_serves_on_a_software_device_only_when_asked(cli, tmp_path, doctor_home, software, tiny_model):
    preload("llama.cpp", doctor_home)
    arguments = ["setup", "--engine", "llama.cpp", "--model", tiny_model, "--yes", "--port", spare_port(), "--json"]
    # Imitated in software, these two features only make the shaders slower to compile.
    simpler = {"GGML_VK_DISABLE_F16": "1", "GGML_VK_DISABLE_COOPMAT": "1"}
    with cli.started(*arguments, env=software | simpler | {"GGML_VK_VISIBLE_DEVICES": "0"}) as setup:
        report = setup.report(seconds=800)
        assert chat(report["endpoint"]["url"], tiny.PROMPT, max_tokens=tiny.TOKENS).strip() == tiny.expected_answer()
        assert setup.stop(signal.SIGINT).code == 0
    steps = {step["step"]: step["text"] for step in report["steps"]}
    assert (report["selected"]["backend"], report["selected"]["verdict"]) == ("vulkan", "jit")
    assert "llvmpipe" in report["selected"]["reason"]
    assert "offloaded 5/5 layers" in steps["prove"]
    assert "Vulkan0 model buffer" in (doctor_home / "logs/proof-gpu.log").read_text()
    assert leftovers(doctor_home) == []

    unasked = cli("serve", "--json", env=software)
    assert (unasked.code, unasked.errors) == (1, ["engine.cpu-fallback"])


@pytest.mark.real
@pytest.mark.parametrize("with_loader", [True, False])
def test_check_lists_a_software_device_and_does_not_count_it(cli, tmp_path, software, with_loader):
    loader = {"LD_LIBRARY_PATH": f"{software['LD_LIBRARY_PATH']}:{lavapipe().parents[3]}/lib"} if with_loader else {}
    check = cli("check", "--json", "--save", "saved.json", env=software | loader)
    [device] = json.loads((tmp_path / "saved.json").read_text())["vulkan"]["devices"]
    assert (device["kind"], device["driver_id"], device["storage_16bit"]) == ("cpu", 13, True)
    assert device["name"].startswith("llvmpipe") and device["heaps"][0]["size"] > 1 << 30
    [row] = [row["text"] for row in check.json["machine"] if row["label"] == "Vulkan"]
    assert (check.json["target"]["gpus"], "software" in row, row.endswith("not used")) == ([], True, True)


@pytest.mark.parametrize(("body", "kind"), [("for (;;) pause();", "hang"), ("raise(SIGSEGV);", "crash")])
def test_a_driver_that_hangs_or_crashes_takes_only_the_child_down(tmp_path, body, kind):
    source = f"#include <signal.h>\n#include <unistd.h>\nvoid vkGetInstanceProcAddr(void) {{ {body} }}"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libvulkan.so.1"]
    subprocess.run(compiler, input=source.encode(), check=True)
    fault = list_vulkan_devices({"LD_LIBRARY_PATH": str(tmp_path)}, timeout=2 if kind == "hang" else 60).fault
    assert fault.kind == kind
