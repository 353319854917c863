"""NVIDIA's real libraries, on simulated machines that have no real GPU."""

import shutil

import pytest

from tests.support.lab import stage
from tests.support.lab.real import debian_driver, toolkit_stub

pytestmark = pytest.mark.real

NO_DRIVER = {"parts": [], "module": "none"}


def check(cli, tmp_path, machine, library_path):
    staged = stage(machine, tmp_path)
    env = staged.env | {"LD_LIBRARY_PATH": str(library_path)}
    result = cli("check", "--json", prefix=staged.prefix, env=env)
    print(result.json["findings"])
    return result.errors, result.json["findings"][0]


def folder_with(tmp_path, name, library):
    (tmp_path / "lib").mkdir()
    shutil.copy(library, tmp_path / "lib")
    (tmp_path / "lib" / name).symlink_to(library.name)
    return tmp_path / "lib"


@pytest.mark.parametrize("branch", [535, 550])
def test_a_driver_without_a_card_is_no_fault(branch, cli, tmp_path):
    errors, first = check(cli, tmp_path, {"gpus": []}, debian_driver(branch))
    assert (errors, first["id"]) == ([], "gpu.none")


def test_a_driver_whose_module_is_not_loaded(cli, tmp_path):
    errors, _ = check(cli, tmp_path, {"driver": NO_DRIVER}, debian_driver(550))
    assert errors == ["driver.not-loaded"]


def test_a_linux_driver_in_front_of_wsl_s(cli, tmp_path):
    machine = {"host": "wsl2", "driver": {"version": "595.79", "build": "595.54"}}
    errors, first = check(cli, tmp_path, machine, debian_driver(535))
    assert errors == ["wsl.linux-driver"]
    assert "libcuda.so.535." in str(first["evidence"])
    assert first["fix"]["verified"]


def test_the_jit_of_550_in_front_of_a_580_driver(cli, tmp_path):
    jit = (debian_driver(550) / "libnvidia-ptxjitcompiler.so.1").resolve()
    errors, first = check(cli, tmp_path, {}, folder_with(tmp_path, "libnvidia-ptxjitcompiler.so.1", jit))
    assert errors == ["jit.mismatch"]
    assert jit.name in str(first["evidence"])
    assert first["fix"]["verified"]


def test_the_stub_under_the_driver_s_name(cli, tmp_path):
    errors, first = check(cli, tmp_path, {}, folder_with(tmp_path, "libcuda.so.1", toolkit_stub()))
    assert errors == ["loader.stub"]
    assert first["fix"]["verified"]


def test_the_untouched_stubs_folder_is_only_a_warning(cli, tmp_path):
    errors, first = check(cli, tmp_path, {}, toolkit_stub().parent)
    assert (errors, first["id"], first["severity"]) == ([], "loader.stub", "warning")
