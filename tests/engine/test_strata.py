"""Strata through the real command line, with a stand-in engine and Terminal on the stand-in driver."""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from engine.adapters import strata_install
from engine.adapters.strata import Strata
from engine.models.gguf.local import local_model
from feed.archives.pack import pack_folder
from feed.base.hashes import hash_file
from tests.support.binaries import cuda_library
from tests.support.hub import Hub
from tests.support.lab import stand_in_driver
from tests.support.own_model_engines import local_setup, moe_model, script
from tests.support.ports import spare_port
from tests.support.serving import leftovers
from tests.support.stand_in_engine import engine_runs
from tests.support.upstreams import Strata as StrataFeed

pytestmark = pytest.mark.usefixtures("measured_home")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return moe_model(tmp_path_factory.mktemp("strata") / "Flash-Next.gguf", "qwen4exp")


@pytest.fixture
def env(tmp_path, monkeypatch):
    """An RTX 4090, and none of the developer's own Strata."""
    monkeypatch.delenv("STRATA_INSTALL_DIR", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return stand_in_driver(tmp_path, ["RTX 4090"]) | {"PATH": f"{tmp_path / 'terminal'}{os.pathsep}{os.defpath}"}


def package(scratch, programs=("strata",), expert_slots=5175):
    folder = scratch / "package"
    cuda_library(folder / "libstrata_kq.so", ["sm_86", "sm_120"])
    for name in programs:
        script(folder / name, "strata_engine.py", scratch, expert_slots=expert_slots)
    return folder


def terminal(path, scratch, checks_key=True):
    return script(path, "strata_terminal.py", scratch, checks_key=checks_key)


def set_up_by_strata(folder, model, encoding="utf-8", **settings):
    config = {
        "exe": "component:strata-engine",
        "args": ["--pack", str(folder / "packs" / "q2_0"), "--native", str(model), "--max-context", "65536"],
        "cwd": str(folder),
        "model_name": "its-own-name",
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "strata-q2_0.json").write_text(json.dumps(config | settings), encoding=encoding)
    return folder / "strata-q2_0.json"


def usual_install(scratch, model, checks_key=True, **settings):
    terminal(scratch / "terminal" / "strata", scratch, checks_key)
    return set_up_by_strata(scratch / "data" / "strata" / "install", model, **settings)


def next_commands(result):
    assert result.code == 0, result.err
    (finding,) = (each for each in result.json["findings"] if each["id"] == "install.missing")
    return finding["fix"]["commands"]


@pytest.mark.parametrize(("program", "family"), [("strata", "qwen"), ("strata-dsv41", "deepseek")])
def test_a_model_that_strata_has_not_packed_is_refused_before_any_download(cli, tmp_path, env, program, family):
    with Hub(tmp_path) as hub:
        result = cli(*local_setup(package(tmp_path, [program]), "--family", family), env=env | hub.env)
    assert (result.code, result.errors, hub.requests) == (1, ["model.unsupported"], [])
    assert "--engine-only" in result.err
    assert ("Strata dropped DeepSeek" in result.err) == ("setup --family deepseek" in result.err) == (family != "qwen")
    assert "doctor run -- strata launch" in result.err
    assert cli("status", "--json").json["installs"] == []


def test_the_deepseek_engine_of_a_feed_is_installed_and_handed_over(cli, tmp_path, env):
    feed = StrataFeed(tmp_path / "release", tmp_path / "key.json")
    entry = feed.entry("cuda13", ["sm_86", "sm_120"])
    archive = feed.folder / entry["url"]
    pack_folder(package(tmp_path, ["strata-dsv41"]), archive)
    entry |= {"size": archive.stat().st_size, "sha256": hash_file(archive)}
    feed.sign([], dsv41={"packages": [entry]})
    source = ("--from", f"strata:{feed.folder}", "--key", feed.key_file)
    result = cli("setup", *source, "--family", "deepseek", "--engine-only", "--yes", "--json", env=env)
    (command,) = next_commands(result)
    assert result.json["selected"]["verdict"] == "compatible"
    setting, *rest = shlex.split(command)
    assert rest == ["doctor", "run", "--", "strata", "launch"]
    program = Path(setting.removeprefix("STRATA_DSV41_EXE="))
    assert program.name == "strata-dsv41"
    assert os.access(program, os.X_OK)


def test_the_steps_after_engine_only_lead_to_a_server(cli, tmp_path, env, model, doctor_home):
    result = cli(*local_setup(package(tmp_path, ["strata", "strata-dsv41"]), "--engine-only"), env=env)
    assert "doctor serve --model FILE.gguf" in next_commands(result)
    original = usual_install(tmp_path, model, api_key="strata's own")
    before = original.read_bytes()
    with cli.started("serve", "--model", model, "--port", spare_port(), "--json", env=env) as running:
        report = running.report()
        assert running.stop(signal.SIGTERM).code == 0
    assert "5175 experts in GPU memory, and the context of its run config, 65536" in str(report["steps"])
    (run,) = engine_runs(tmp_path)
    assert Path(run["program"]).is_relative_to(doctor_home)
    assert run["arguments"] == ["--serve", *json.loads(before)["args"]]
    assert run["env"]["CUDA_VISIBLE_DEVICES"] == "0"
    assert original.read_bytes() == before
    assert leftovers(doctor_home, seconds=5) == []


def test_a_checkout_serves_with_its_own_python_and_the_key(cli, tmp_path, env, model):
    checkout = tmp_path / "Strata"
    set_up_by_strata(checkout, model, exe=str(checkout / "engine" / "strata"))
    terminal(checkout / "strata.py", tmp_path).chmod(0o644)
    (checkout / ".venv" / "bin").mkdir(parents=True)
    (checkout / ".venv" / "bin" / "python").symlink_to(sys.executable)
    package(tmp_path).rename(checkout / "engine")
    (checkout / "CMakeLists.txt").touch()
    (tmp_path / "config" / "strata").mkdir(parents=True)
    (tmp_path / "config" / "strata" / "settings.json").write_text(json.dumps({"installs": [str(checkout)]}))
    with cli.started(*local_setup(checkout, "--model", model, "--api-key", "secret"), env=env) as running:
        assert running.report()["answer"]["text"] == "Paris"


def test_a_server_that_ignores_the_key_is_stopped(cli, tmp_path, env, model):
    usual_install(tmp_path, model, checks_key=False)
    result = cli(*local_setup(package(tmp_path), "--model", model, "--api-key", "secret"), env=env)
    assert result.errors == ["engine.failed"]
    assert "without the API key" in result.err


def test_an_engine_with_nothing_on_the_gpu_is_stopped(cli, tmp_path, env, model):
    usual_install(tmp_path, model)
    result = cli(*local_setup(package(tmp_path, expert_slots=0), "--model", model), env=env)
    assert result.errors == ["engine.cpu-fallback"]


def test_what_is_missing_for_a_local_model_is_named(cli, tmp_path, env, model):
    arguments = local_setup(package(tmp_path), "--model", model)
    assert f"no run config in {tmp_path / 'data' / 'strata' / 'install'}" in cli(*arguments, env=env).err
    set_up_by_strata(tmp_path / "elsewhere", model)
    result = cli(*arguments, env=env | {"STRATA_INSTALL_DIR": str(tmp_path / "elsewhere")})
    assert result.errors == ["model.unsupported"]
    assert "is not on the PATH" in result.err


def test_the_terminal_is_not_taken_for_the_engine(cli, tmp_path):
    terminal(tmp_path / "terminal" / "bin" / "strata", tmp_path)
    result = cli(*local_setup(tmp_path / "terminal", "--engine-only", "--allow-cpu"))
    assert result.errors == ["package.invalid"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_run_config_is_found_among_other_files(tmp_path, monkeypatch, model, encoding):
    monkeypatch.setenv("STRATA_INSTALL_DIR", str(tmp_path))
    (tmp_path / "link.gguf").symlink_to(model)
    set_up_by_strata(tmp_path, model, exe="strata-kolibri").rename(tmp_path / "strata-another-engine.json")
    for index, text in enumerate(["", "{", "[1]", '{"exe": "strata", "args": 5}', "[" * 100_000]):
        (tmp_path / f"strata-{index}.json").write_text(text)
    assert f"{tmp_path / 'strata-0.json'}, which cannot be read" in Strata().refusal(local_model(model))
    set_up_by_strata(tmp_path, "link.gguf", encoding, exe="C:\\Strata\\engine\\strata.exe")
    assert strata_install.run_config(model)["model_name"] == "its-own-name"
