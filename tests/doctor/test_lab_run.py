"""`doctor run` on simulated machines, with programs that really crash, hang and exit."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.cli import DOCTOR
from tests.support.lab import stage
from tests.support.lab.driver import KERNEL, PROGRAM, RIGHT_OUTPUT

CURED = "case-1-ds4-wsl-jit"


def run_on(staged, cli, *command, env=None, **options):
    return cli("run", "--", *command, prefix=staged.prefix, env=staged.env | (env or {}), **options)


def test_it_cures_a_program_that_segfaults_when_started_bare(cli, tmp_path):
    staged = stage(CURED, tmp_path)
    assert staged.run(*PROGRAM, KERNEL).returncode == -signal.SIGSEGV

    cured = run_on(staged, cli, *PROGRAM, KERNEL, env={"CUDA_CACHE_DISABLE": "1"})

    assert cured.code == 0
    assert json.loads(cured.out)["gpus"][0]["output"] == RIGHT_OUTPUT
    assert "LD_LIBRARY_PATH" in cured.err


def test_the_cure_keeps_the_rest_of_the_path(cli, tmp_path):
    shown = run_on(stage("stub-on-path", tmp_path), cli, "printenv", "LD_LIBRARY_PATH")
    assert "/opt/app/lib" in shown.out.strip().split(":")


def test_it_says_why_a_program_crashed_when_there_is_no_cure(cli, tmp_path):
    crashed = run_on(stage("jit-only-foreign", tmp_path), cli, *PROGRAM, KERNEL)
    assert crashed.code in (-signal.SIGSEGV, 128 + signal.SIGSEGV)
    assert "SIGSEGV" in crashed.err
    assert "libnvidia-ptxjitcompiler.so.550.163.01" in crashed.err


def test_a_healthy_machine_is_not_blamed_for_a_crash(cli, tmp_path):
    crashed = run_on(stage({}, tmp_path), cli, "sh", "-c", "kill -SEGV $$")
    assert "SIGSEGV" in crashed.err
    assert "[driver." not in crashed.err


def test_arguments_streams_and_the_exit_code_pass_through(cli, tmp_path):
    script = 'cat; printf "%s|" "$@" "$CUDA_CACHE_DISABLE"; echo complaint >&2; exit 42'
    done = run_on(stage(CURED, tmp_path), cli, "sh", "-c", script, "sh", "--json", "a b", "--", input=b"typed|")
    assert (done.code, done.out) == (42, "typed|--json|a b|--||")
    assert "complaint" in done.err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda number: number.name)
def test_signals_reach_the_program(number, tmp_path):
    staged = stage(CURED, tmp_path)
    script = f"import signal, sys, time; signal.signal({number:d}, lambda *_: sys.exit(77)); print(); time.sleep(20)"
    command = [*staged.prefix, DOCTOR, "run", "--", sys.executable, "-uc", script]
    with subprocess.Popen(
        command, env=os.environ | staged.env, stdout=subprocess.PIPE, start_new_session=True
    ) as doctor:
        assert doctor.stdout.readline() == b"\n"
        doctor.send_signal(number)
        assert doctor.wait(30) == 77


@pytest.mark.parametrize(("machine", "value"), [("hidden-empty", ""), ("stub-and-hidden", "-1")])
def test_a_gpu_hidden_on_purpose_stays_hidden(machine, value, cli, tmp_path):
    shown = run_on(stage(machine, tmp_path), cli, "printenv", "CUDA_VISIBLE_DEVICES")
    assert (shown.code, shown.out) == (0, f"{value}\n")


def test_a_cure_leaves_the_choice_of_gpu_alone(cli, tmp_path):
    machine = {
        "gpus": ["RTX 4090", "RTX 2060"],
        "env": {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DISABLE_PTX_JIT": "1"},
    }
    done = run_on(stage(machine, tmp_path), cli, *PROGRAM, KERNEL)
    assert [gpu["name"] for gpu in json.loads(done.out)["gpus"]] == ["NVIDIA GeForce RTX 2060"]
