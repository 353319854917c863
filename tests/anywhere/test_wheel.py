"""The wheel as users get it: whole, installable on every platform, and working far from the checkout."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest

from tests.anywhere.tools import uv
from tests.support import cli as support
from tests.support.engines import preload
from tests.support.lab import stand_in_driver
from tests.support.materials import ROOT
from tests.support.ports import spare_port

pytestmark = pytest.mark.real

PACKAGES = ("doctor", "engine", "feed")
PLATFORMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "x86_64-pc-windows-msvc",
    "aarch64-apple-darwin",
    "x86_64-apple-darwin",
]


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file())
    sources = {path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources
    assert {"engine/driver/kernel.fatbin", "feed/catalog/bundled/root.json"} <= sources


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("python", "macos"), [("3.11", "13.0"), ("3.15", "15.0")])
def test_every_dependency_has_a_wheel(platform, python, macos, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", macos)
    target = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    pins = uv("pip", "compile", ROOT / "pyproject.toml", "--python", sys.executable, *target)
    assert ("cuda-bindings==" in pins) == ("darwin" not in platform)


@pytest.mark.timeout(900)
def test_the_installed_wheel_does_the_main_job_beside_stray_modules(wheel, cli, tmp_path, doctor_home, monkeypatch):
    preload("llama.cpp", doctor_home)
    venv = tmp_path / "my vënv"
    uv("venv", "--python", sys.executable, venv)
    uv("pip", "install", "--python", venv, wheel)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setattr(support, "DOCTOR", str(venv / "bin/doctor"))
    for name in (*PACKAGES, "json", "cuda", "pynvml"):
        (cli.cwd / f"{name}.py").write_text(f"raise SystemExit('the stray {name}.py was imported')")

    saved = tmp_path / "snapshot.json"
    check = cli("check", "--require", "gpu", "--json", "--save", saved, env=stand_in_driver(tmp_path))
    assert (check.code, check.json["findings"]) == (0, [])
    assert '"interface": "cuda-bindings"' in saved.read_text()

    no_gpu = stand_in_driver(tmp_path, [])
    with cli.started("setup", "--family", "smollm", "--yes", "--port", spare_port(), "--json", env=no_gpu) as setup:
        assert "Paris" in setup.report(seconds=800)["answer"]["text"]
        assert setup.stop(signal.SIGINT).code == 0

    for script, words in (("engine-doctor", "check"), ("setup", "--family")):
        usage = subprocess.run([venv / "bin" / script, "--help"], cwd=cli.cwd, capture_output=True, check=True)
        assert words in os.fsdecode(usage.stdout)
