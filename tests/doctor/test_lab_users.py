"""Other people's processes, and what a shared snapshot or report says of people, on simulated machines."""

import pytest

from tests.support.lab import stage
from tests.support.lab.description import describe
from tests.support.lab.driver import gpu_uuid
from tests.support.lab.privacy import assert_anonymous
from tests.support.lab.system import HOST_NAME, USERS

HER_LIBRARIES = "/home/marigold/lib"
SECRETS = {"HF_TOKEN": "hf_notARealToken", "CUDA_API_KEY": "notARealKey", "https_proxy": "me:notARealPassword@proxy"}


def test_case_2_the_shell_is_fine_and_the_process_is_not(cli, tmp_path):
    staged = stage("case-2-ollama-service", tmp_path)

    shell = cli("check", "--json", prefix=staged.prefix, env=staged.env | {"LD_LIBRARY_PATH": "/usr/lib/wsl/lib"})
    process = cli("check", "--json", "--pid", "{pid}", prefix=staged.prefix, env=staged.env)

    assert (shell.code, shell.errors) == (0, [])
    assert (process.code, process.errors) == (1, ["wsl.linux-driver"])
    assert "libcuda.so.525.147.05" in str(process.json["findings"][0]["evidence"])


def test_a_fault_in_the_shell_is_not_the_service_s(cli, tmp_path):
    staged = stage({"env": {"CUDA_VISIBLE_DEVICES": ""}, "process": {"unit": "ollama", "user": "ollama"}}, tmp_path)
    assert cli("check", "--json", "--service", "ollama", prefix=staged.prefix, env=staged.env).errors == []


def test_a_service_that_does_not_exist_is_bad_input(cli, tmp_path):
    staged = stage("case-2-ollama-service", tmp_path)
    refused = cli("check", "--service", "olama", prefix=staged.prefix, env=staged.env)
    assert refused.code == 2
    assert "olama" in refused.err


def test_a_user_who_may_not_read_a_process_is_told_so(cli, tmp_path):
    staged = stage({"user": "marigold", "process": {"user": "ollama"}}, tmp_path)
    refused = cli("check", "--pid", "{pid}", prefix=staged.prefix, env=staged.env)
    assert refused.code == 2
    assert "sudo" in refused.err


@pytest.mark.parametrize(
    ("arguments", "running", "env"),
    [
        (["--pid", "{pid}"], True, {"LD_LIBRARY_PATH": HER_LIBRARIES}),
        (["--service", "llama"], False, {"LD_PRELOAD": f"{HER_LIBRARIES}/libnvidia-ml.so.1"}),
    ],
    ids=["process", "stopped-service"],
)
def test_root_loads_a_user_s_libraries_only_as_that_user(arguments, running, env, cli, tmp_path):
    trace = "/run/shared/loaded-by"
    libraries = {"parts": ["cuda", "nvml", "jit"], "folder": HER_LIBRARIES, "version": "550.163.01", "trace": trace}
    process = {"user": "marigold", "unit": "llama", "running": running, "env": env}
    staged = stage({"libraries": [libraries], "process": process}, tmp_path)
    staged.files.write(trace, mode=0o666)

    cli("check", *arguments, prefix=staged.prefix, env=staged.env)

    assert set((staged.files / trace).read_text().split()) == {str(USERS["marigold"][0])}


@pytest.mark.parametrize("asker", ["marigold", "root"])
def test_reports_and_snapshots_name_nobody(asker, cli, tmp_path):
    folder = f"/home/marigold/builds/{HOST_NAME}/lib"
    env = SECRETS | {
        "LD_LIBRARY_PATH": f"{folder}:/mnt/c/Users/Wilhelmina/cuda",
        "CUDA_VISIBLE_DEVICES": gpu_uuid(1)[:12],
    }
    machine = describe(
        {
            "gpus": ["RTX 3090", "RTX 3090"],
            "libraries": [{"parts": ["jit"], "folder": folder, "version": "550.163.01"}],
            **({"user": asker, "env": env} if asker != "root" else {"process": {"user": "marigold", "env": env}}),
        }
    )
    staged, saved = stage(machine, tmp_path), "/run/shared/snapshot.json"
    subject = ["--pid", "{pid}"] if machine.process else []

    cli("check", "--save", saved, *subject, prefix=staged.prefix, env=staged.env)
    report = cli("report", *subject, prefix=staged.prefix, env=staged.env).out

    for text in (report, (staged.files / saved).read_text()):
        assert_anonymous(text, machine, "Wilhelmina", "notAReal")
        assert all(fact in text for fact in ("RTX 3090", "580.178.04", "libnvidia-ptxjitcompiler.so.550.163.01"))
    assert cli("check", "--json", "--from", staged.files / saved).errors == ["jit.mismatch"]
