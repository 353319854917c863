"""The wheel under Windows Python in wine, with a stand-in nvcuda.dll and llama-server.exe: `pytest -m wine`."""

import os
import signal
import time

import psutil
import pytest
import requests

from engine.proving.tiny import write_tiny_model
from tests.anywhere.wine import booted, windows_path
from tests.support.hub import Hub
from tests.support.materials import FIXTURES
from tests.support.ports import spare_port
from tests.support.stand_in_engine import engine_runs

pytestmark = [pytest.mark.wine, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def machine(tmp_path_factory, wheel):
    with booted(tmp_path_factory.mktemp("windows"), wheel) as machine:
        yield machine


@pytest.fixture
def windows(machine):
    machine.install_driver(["RTX 4090"])
    return machine


def wait_until_no_engine_runs(home):
    def engines():
        lines = (" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))
        return [line for line in lines if "llama-server" in line and home.parent.name in line]

    deadline = time.monotonic() + 30
    while left := engines():
        assert time.monotonic() < deadline, left
        time.sleep(0.2)


def test_check_runs_the_kernel_on_each_gpu_through_the_bindings(windows, tmp_path):
    windows.install_driver(["RTX 4090", "RTX 3090"])
    check = windows.doctor("check", "--require", "gpu", "--save", tmp_path / "saved.json")
    assert check.code == 0
    assert check.out.count("PTX kernel correct") == 2
    assert r"C:\windows\system32\nvcuda.dll" in check.out
    assert '"interface": "cuda-bindings"' in (tmp_path / "saved.json").read_text()


@pytest.mark.parametrize(
    ("driver", "errors"),
    [
        ({"gpus": []}, []),
        ({"parts": ["nvml"]}, ["driver.missing"]),
        ({"parts": ["cuda", "nvml"]}, ["jit.mismatch"]),
        ({"faults": {"cuInit": "segv"}}, ["driver.crash"]),
        ({"faults": {"cuLaunchKernel": "segv"}}, ["driver.crash"]),
        ({"faults": {"cuInit": "hang"}}, ["driver.hang"]),
        ({"gpus": [{"card": "sm_89", "computes": "nothing"}]}, ["kernel.wrong-result"]),
    ],
    ids=str,
)
def test_check_names_the_fault(windows, driver, errors):
    windows.install_driver(**driver)
    check = windows.doctor("check", "--json")
    assert (check.code, check.errors) == (len(errors), errors)


def test_the_cure_is_written_for_powershell_and_applied_by_run(windows):
    env = {"CUDA_DISABLE_PTX_JIT": "1"}
    fix = windows.doctor("check", "--json", env=env).json["findings"][0]["fix"]
    assert (fix["verified"], fix["commands"]) == (True, ["$env:CUDA_DISABLE_PTX_JIT = $null"])
    program = "import os; print(os.environ.get('CUDA_DISABLE_PTX_JIT')); raise SystemExit(7)"
    run = windows.doctor("run", "--", windows.python, "-c", program, env=env)
    assert (run.code, run.out) == (7, "None\n")


def test_select_inspect_and_explain(windows, tmp_path):
    selected = windows.doctor("select", "--gpu", "sm_89", "--platform", "linux-x86_64", "--json").json["selected"]
    assert (selected["backend"], selected["verdict"]) == ("cuda", "native")

    inspected = windows.doctor("inspect", windows.engine_zip(tmp_path, "1", ["sm_86"]), "--json").json
    assert (inspected["archs"], inspected["verdict"]) == (["sm_86"], "compatible")

    # As PowerShell's > saves it.
    log = tmp_path / "löğ.txt"
    log.write_text((FIXTURES / "logs/founding/1-ds4-wsl2-jit.log").read_text(), "utf-16", newline="\r\n")
    assert windows.doctor("explain", log, "--json").errors == ["wsl.linux-driver"]


def test_install_serve_update_and_roll_back_from_a_local_feed(windows, tmp_path, doctor_home):
    def doctor(*arguments):
        result = windows.doctor(*arguments, "--json")
        assert result.code == 0, result
        return result.json

    def publish(version, **behaviour):
        archive = windows.engine_zip(tmp_path, version, ["compute_80"], **behaviour)
        doctor("feed", "publish", folder, archive, "--keys", keys, "--engine", "llama.cpp", "--version", version)

    def version_at(report):
        return requests.get(report["endpoint"]["url"], timeout=30, proxies={"http": ""}).json()["version"]

    folder, keys, model = tmp_path / "my fëed", tmp_path / "keys", tmp_path / "模型.gguf"
    write_tiny_model(model)
    doctor("feed", "init", folder, "--keys", keys)
    publish("1")
    doctor("feed", "add", "local", folder, "--root", folder / "root.json")

    program, listening = windows.scripts / "doctor.exe", ("--port", spare_port(), "--json")
    with windows.started(windows.scripts / "setup.exe", "--model", model, "--yes", *listening) as setup:
        report = setup.report()
        assert (report["selected"]["verdict"], report["answer"]["text"]) == ("jit", "It is Paris.")
        assert windows_path(model) in engine_runs(tmp_path)[-1]["arguments"]
        assert "Invoke-RestMethod" in setup.result.err
        assert list(doctor_home.glob("installs/*/jit-cache/*"))

        publish("2", fault="wrong-on-gpu")
        assert windows.doctor("update", "--json").errors == ["engine.wrong-result"]
        publish("3")
        doctor("update")
        assert version_at(report) == "1"
        # Wine turns this into Ctrl-C.
        os.killpg(setup.process.pid, signal.SIGINT)
        assert setup.process.wait(60) == 0
    wait_until_no_engine_runs(doctor_home)

    assert doctor("status")["active"]["version"] == "3"
    assert doctor("rollback")["active"]["version"] == "1"
    with windows.started(program, "serve", *listening) as serve:
        assert version_at(serve.report()) == "1"
        [server] = doctor("status")["servers"]
        windows.must("taskkill", "/F", "/PID", server["pid"])
        serve.process.wait(60)
    wait_until_no_engine_runs(doctor_home)

    assert not [path for path in doctor_home.rglob("*") if path.is_symlink()]
    doctor("remove", "--all")
    assert not list(doctor_home.glob("installs/*"))


def test_an_engine_that_lacks_its_dll_is_named(windows, tmp_path):
    package = windows.engine_zip(tmp_path, "1", [], without_dll=True)
    consent = ("--allow-unsigned", "--allow-cpu", "--yes")
    setup = windows.doctor("setup", "--package", package, "--engine-only", *consent, "--json")
    assert setup.errors == ["loader.missing-library"]


def test_a_model_from_the_hub_needs_no_symlinks(windows, tmp_path):
    windows.install_driver([])
    package = windows.engine_zip(tmp_path, "1", [])
    write_tiny_model(tmp_path / "tiny.gguf")
    with Hub(tmp_path) as hub:
        hub.add("owner/tiny", {"tiny-Q8_0.gguf": (tmp_path / "tiny.gguf").read_bytes()})
        env = hub.env | {name: windows_path(hub.env[name]) for name in ("HF_HOME", "HF_HUB_CACHE")}
        choice = ("--package", package, "--allow-unsigned", "--model", "owner/tiny:Q8_0")
        setup = windows.doctor("setup", *choice, "--no-serve", "--yes", "--json", env=env)
    assert setup.code == 0, setup
    [model] = hub.cache.glob("*/snapshots/*/*.gguf")
    assert not model.is_symlink()
    assert model.read_bytes() == (tmp_path / "tiny.gguf").read_bytes()


def test_a_file_is_replaced_although_a_scanner_holds_it_for_a_moment(windows, tmp_path):
    program = """if True:
        import pathlib, sys, threading
        from feed.base.files import rename
        old, new = pathlib.Path(sys.argv[1], "old"), pathlib.Path(sys.argv[1], "new")
        threading.Timer(1, old.open().close).start()
        rename(new, old)
    """
    for name in ("old", "new"):
        (tmp_path / name).write_text(name)
    windows.must(windows.scripts / "python.exe", "-c", program, tmp_path)
    assert (tmp_path / "old").read_text() == "new"
