"""What is read of an app's port, log and files."""

import json
import os
import socket
import subprocess
import sys

import pytest
from msgspec.structs import replace

from doctor.evidence.apps import api, journal
from doctor.evidence.apps.holders import holders_of
from doctor.evidence.apps.installed import app_of_command, installed_apps
from doctor.evidence.apps.loads import reported_by_ollama
from doctor.evidence.apps.processes import Observed, open_files
from doctor.evidence.apps.recognise import engine_in
from doctor.evidence.system.cores import cpus_of, usable_cores
from engine.driver.records import Card, NvmlProbe
from engine.driver.run import NvmlRun
from feed.base.failures import BadInput
from tests.support.lab import stand_in_driver

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_only_a_loopback_port_that_the_process_alone_listens_on_is_asked():
    def holding(*sockets):
        opened = frozenset(os.readlink(f"/proc/self/fd/{each.fileno()}") for each in sockets)
        assert opened <= open_files(os.getpid())
        return Observed(pid=os.getpid(), arguments=("llama-server", "--port", "80"), opened=opened)

    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as own:
        assert api.own_address(holding(own)) == own.getsockname()
        assert api.own_address(replace(holding(own), opened=None)) is None
        with socket.create_server(own.getsockname(), reuse_port=True):
            assert api.own_address(holding(own)) is None


@pytest.mark.parametrize(
    ("command", "mapped", "engine"),
    [
        ("/usr/bin/ollama serve", [], "ollama"),
        ("ollama run qwen", [], None),
        ("/lib/ld-linux-x86-64.so.2 --library-path /x ./llama-server", [], "llama.cpp"),
        ("./bee -m a.gguf", ["/x/libllama.so"], "llama.cpp"),
        ("sha256sum a.gguf", [], None),
        ("python3 koboldcpp.py", ["/x/koboldcpp_cublas.so"], "koboldcpp"),
        ("node", ["/u/.lmstudio/extensions/backends/llama.cpp-linux-x86_64-avx2-1.5.0/libllama.so"], "lm-studio"),
        ("python app.py", ["/e/site-packages/llama_cpp/lib/libllama.so", "/e/libtorch_cpu.so"], "llama-cpp-python"),
        ("VLLM::EngineCore", ["/e/site-packages/torch/lib/libtorch_cpu.so"], "vllm"),
        ("python -m http.server", [], None),
    ],
)
def test_an_engine_is_known_by_its_command_or_its_libraries(command, mapped, engine):
    assert engine_in(Observed(pid=5, arguments=tuple(command.split()), mapped=dict.fromkeys(mapped, 1))) == engine


@pytest.mark.parametrize(
    ("program", "library", "engine"),
    [
        ("/env/bin/python3.12", "/env/lib/libllama.so.0", "llama-cpp-python"),
        (r"C:\env\python.exe", r"C:\env\Library\bin\llama.dll", "llama-cpp-python"),
        ("/env/bin/python3.12", "/opt/lib/libllama.so", "llama.cpp"),
        ("/env/bin/bee", "/env/lib/libllama.so", "llama.cpp"),
    ],
)
def test_condas_llama_cpp_python_is_known_by_the_library_beside_its_python(program, library, engine):
    assert engine_in(Observed(pid=5, arguments=(program, "m.gguf"), program=program, mapped={library: 1})) == engine


def test_only_the_last_run_of_a_log_counts_and_a_pipe_is_not_read(tmp_path):
    earlier = "msg=\"server config\"\nunknown model architecture: 'gemma4'\noffloaded 1/5 layers to GPU\n"
    assert journal.logged(earlier) == journal.Logged((1, 5), "gemma4")
    assert journal.logged(earlier + 'msg="server config"\n') == journal.Logged()
    os.mkfifo(tmp_path / "pipe")
    assert journal.tail(str(tmp_path / "pipe")) == ""


def test_an_odd_answer_from_the_api_is_no_fact():
    loads = reported_by_ollama({"models": [7, {"name": "a", "size": "big", "size_vram": -1, "context_length": 2**70}]})
    assert [(load.size, load.on_gpu, load.context) for load in loads] == [(None, None, None)]


def test_nvml_lists_who_holds_a_card_though_it_lacks_one_of_the_two_calls(tmp_path):
    env = stand_in_driver(tmp_path, [{"card": "A100", "total_mib": 3, "free_mib": 1, "used_by": 42}])
    with NvmlRun(os.environ | env, 60) as survey:
        (card,) = survey.read().cards
    assert list(map(tuple, card.processes)) == [(42, 2 << 20)]


def test_a_pid_of_another_namespace_is_not_taken_for_a_process_here():
    card = Card(index=0, vram=100, vram_free=99, processes=((os.getpid(), 1),))
    assert [holder.name for holder in holders_of(NvmlProbe(cards=(card,)))] == [""]


def test_a_program_that_only_draws_is_not_named_where_no_size_is_told():
    card = Card(index=0, vram=100, vram_free=99, processes=((os.getpid(), None),))
    assert holders_of(NvmlProbe(cards=(card,))) == ()


def backends(apps):
    return [(app.engine, [(each.name, each.loaded) for each in app.build.backends]) for app in apps]


def test_installed_apps_by_name_and_by_path(cuda_build, tmp_path, monkeypatch):
    env = {"PATH": f"{cuda_build}:{tmp_path}"}
    for name in ("llama.cpp", "llama-server", str(cuda_build), f"{cuda_build}/llama-server"):
        assert backends(installed_apps(name, env)) == [("llama.cpp", [("cuda", None)])]
    assert backends(app_of_command([f"{cuda_build}/llama-server", "-m", "gone.gguf"], {}))[0][0] == "llama.cpp"

    (tmp_path / "koboldcpp").write_bytes(b"\0" * 99 + b"koboldcpp_default.so\0koboldcpp_vulkan.so\0")
    (tmp_path / "koboldcpp").chmod(0o755)
    assert backends(installed_apps("KoboldCpp", env)) == [("koboldcpp", [("vulkan", None)])]

    monkeypatch.setenv("HOME", str(tmp_path))
    for runtime in ("avx2", "nvidia-cuda12-avx2"):
        (tmp_path / f".lmstudio/extensions/backends/llama.cpp-linux-x86_64-{runtime}-2.13.0").mkdir(parents=True)
    (tmp_path / ".lmstudio/.internal").mkdir()
    choice = [{"model_format": "gguf", "name": "llama.cpp-linux-x86_64-avx2", "version": "2.13.0"}]
    (tmp_path / ".lmstudio/.internal/backend-preferences-v1.json").write_text(json.dumps(choice))
    assert backends(installed_apps("LM Studio", env)) == [("lm-studio", [("cuda", False)])]


def test_each_engine_of_a_python_environment(cuda_build, tmp_path):
    site = tmp_path / ".venv/lib/python3.12/site-packages"
    for package in ("torch", "vllm", "llama_cpp/lib", "vllm-0.21.0.dist-info"):
        (site / package).mkdir(parents=True)
        (site / package.partition("/")[0] / "__init__.py").touch()
    (site / "torch/version.py").write_text("__version__ = '2.11.0+cu130'\ncuda: Optional[str] = '13.0'\nhip = None\n")
    (site / "llama_cpp/lib/libllama.so").write_bytes((cuda_build / "libcudart.so.77").read_bytes())
    apps = installed_apps(str(tmp_path), {})
    assert backends(apps) == [("vllm", [("cuda", None)]), ("llama-cpp-python", []), ("pytorch", [("cuda", None)])]
    assert [app.version for app in apps] == ["0.21.0", None, "2.11.0+cu130"]
    # conda-forge's package leaves the library in the environment's own folder.
    (site / "llama_cpp/lib/libllama.so").rename(tmp_path / ".venv/lib/libllama.so")
    assert backends(installed_apps(str(tmp_path), {}))[1] == ("llama-cpp-python", [])


@pytest.mark.parametrize("name", ["no-such-app", "/bin/ls", "/dev/null", ""])
def test_what_is_no_app_is_refused_with_the_names_that_are_known(name):
    with pytest.raises(BadInput) as refused:
        installed_apps(name, {"PATH": "/bin"})
    assert "ollama" in refused.value.finding.fix.text


def test_a_process_that_openmp_pins_still_has_every_cpu():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as pinned:
        os.sched_setaffinity(pinned.pid, [min(os.sched_getaffinity(0))])
        assert cpus_of(pinned.pid, {}) == 1
        assert cpus_of(pinned.pid, {"OMP_PROC_BIND": "true"}) >= usable_cores()
