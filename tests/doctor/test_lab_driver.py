"""The stand-in driver against what a real one was seen to do. The lab's other tests are only as true as this."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.binaries import fatbin
from tests.support.lab import stage, stand_in_driver
from tests.support.lab.driver import KERNEL, PROGRAM, RIGHT_OUTPUT, gpu_uuid

MACHINE_CODE = KERNEL.with_suffix(".fatbin")
SEGFAULT = -signal.SIGSEGV
NO_SUCH_KERNEL = 500


def run_program(env, image=KERNEL):
    """The program's report. A crash is a status too: minus the signal."""
    done = subprocess.run([*PROGRAM, image], env=env, capture_output=True)
    return json.loads(done.stdout) if done.stdout else {"status": done.returncode}


def test_it_runs_the_kernel_that_it_is_given(tmp_path):
    env = stand_in_driver(tmp_path)
    changed = tmp_path / "changed.ptx"
    changed.write_text(KERNEL.read_text().replace("1664525", "3"))
    assert run_program(env)["gpus"][0]["output"] == RIGHT_OUTPUT
    assert run_program(env, changed)["gpus"][0]["output"] == [4 * number for number in range(64)]


def test_a_kernel_cannot_write_outside_its_memory(tmp_path):
    wild = tmp_path / "wild.ptx"
    wild.write_text(KERNEL.read_text().replace("[%rd7]", "[%rd7+256]"))
    assert run_program(stand_in_driver(tmp_path), wild)["status"] == 700


@pytest.mark.parametrize(
    ("status", "values"),
    [
        (100, ["", "-1", "1", "1,0", "all", "none", '"0"', "GPU-00000000"]),
        (101, ["0,0"]),
        (0, ["0,1", " 0", gpu_uuid(0), gpu_uuid(0)[:12]]),
    ],
)
def test_visible_devices_as_on_one_h100(status, values, tmp_path):
    env = stand_in_driver(tmp_path, ["H100"])
    seen = {value: run_program(env | {"CUDA_VISIBLE_DEVICES": value})["status"] for value in values}
    assert seen == dict.fromkeys(values, status)


def test_the_fastest_gpu_comes_first_unless_the_bus_order_is_asked_for(tmp_path):
    env = stand_in_driver(tmp_path, ["RTX 2060", "RTX 4090"])
    assert "4090" in run_program(env)["gpus"][0]["name"]
    assert "2060" in run_program(env | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})["gpus"][0]["name"]


@pytest.mark.parametrize(
    ("archs", "isa", "status"),
    [
        ("sm_90 sm_90a compute_75 compute_80 compute_89 compute_90 compute_90a", (9, 0), 0),
        ("sm_75 sm_80 sm_86 sm_89 sm_100 sm_100f sm_120 compute_100 compute_100f compute_120", (9, 0), 209),
        ("compute_80", (9, 1), 222),
    ],
)
def test_images_as_on_an_h100_with_driver_580(archs, isa, status, tmp_path):
    env, image = stand_in_driver(tmp_path, ["H100"]), tmp_path / "image"
    for arch in archs.split():
        image.write_bytes(fatbin([arch], ptx_isa=isa))
        # These images hold another kernel than the one that the program goes on to ask for.
        assert run_program(env, image)["status"] in ([status] if status else [0, NO_SUCH_KERNEL]), arch


def test_a_foreign_jit_crashes_unless_the_cache_is_warm_or_the_image_is_machine_code(tmp_path):
    cache = {"CUDA_CACHE_PATH": str(tmp_path / "cache")}
    healthy = stand_in_driver(tmp_path / "healthy") | cache
    foreign = stand_in_driver(tmp_path / "foreign", foreign_jit="550.163.01") | cache
    assert run_program(foreign)["status"] == SEGFAULT
    assert run_program(foreign, MACHINE_CODE)["status"] == 0
    assert run_program(healthy)["status"] == 0
    assert run_program(foreign)["status"] == 0
    assert run_program(foreign | {"CUDA_CACHE_DISABLE": "1"})["status"] == SEGFAULT


def test_the_jit_switches(tmp_path):
    env = stand_in_driver(tmp_path)
    assert run_program(env | {"CUDA_DISABLE_PTX_JIT": "1"})["status"] == 223
    assert run_program(env | {"CUDA_FORCE_PTX_JIT": "1"}, MACHINE_CODE)["status"] == 209


def test_a_machine_cannot_change_the_real_one(tmp_path):
    real_name = os.uname().nodename
    staged = stage("case-1-ds4-wsl-jit", tmp_path)
    assert "Read-only" in staged.run("touch", "/etc/ld.so.cache", env={"LC_ALL": "C"}).stderr
    assert staged.run("touch", "/var/made-in-the-lab").returncode == 0
    assert (staged.files / "/var/made-in-the-lab").exists()
    assert not os.path.exists("/var/made-in-the-lab")
    assert os.uname().nodename == real_name
