"""A real llama.cpp that needs a newer glibc than this machine's, from the upstream feed to a right answer."""

import json
import re
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from engine.proving import tiny
from tests.support import supplements
from tests.support.engines import cpu_engine
from tests.support.lab import stand_in_driver
from tests.support.materials import cached
from tests.support.ports import spare_port
from tests.support.serving import chat
from tests.support.upstream import flat_archive, serve_upstream

LEFT_TO_THE_HOST = ("libstdc++.so.6", "libgcc_s.so.1", "libgomp.so.1")
ABSENT_BACKENDS = {"libggml-blas.so.0": "ggml_backend_blas_reg", "libggml-vulkan.so.0": "ggml_backend_vk_reg"}


@pytest.fixture
def upstream(tmp_path):
    supplements.require_old_glibc()
    with serve_upstream(tmp_path) as served:
        yield served


def pack(folder):
    """The bundled llama.cpp in upstream's layout. Two back ends give way to empty ones that need glibc 2.38."""
    engine = cpu_engine()
    linked = map(
        Path, re.findall(r"=> (.+) \(", subprocess.check_output(["ldd", engine / "bin/llama-server"], text=True))
    )
    left_out = (*LEFT_TO_THE_HOST, *ABSENT_BACKENDS, "libmkl", "libvulkan")
    kept = [path for path in linked if path.is_relative_to(engine) and not path.name.startswith(left_out)]
    for name, function in ABSENT_BACKENDS.items():
        source = f"void *{function}(void) {{ return 0; }}"
        kept.append(supplements.compile_for_new_glibc(folder / name, source, f"-Wl,-soname,{name}"))
    flat_archive(folder / "engine.tar.gz", [engine / "bin/llama-server", *kept])


def engine_of(command):
    (process,) = [child for child in psutil.Process(command.process.pid).children() if child.name() == "llama-server"]
    return process


def answers_rightly(url, **options):
    return chat(url, tiny.PROMPT, max_tokens=tiny.TOKENS, **options).strip() == tiny.expected_answer()


def routed_answer(program, env, model):
    """In router mode the server starts itself again for each model."""
    url, arguments = f"http://127.0.0.1:{(port := spare_port())}", ["--models-dir", model.parent, "--port", str(port)]
    request = json.dumps({"model": model.stem, "prompt": tiny.PROMPT, "max_tokens": tiny.TOKENS, "temperature": 0})
    with subprocess.Popen([program, *arguments], env=env, stderr=subprocess.DEVNULL) as router:
        try:
            while not any(each.status == "LISTEN" for each in psutil.Process(router.pid).net_connections()):
                assert router.poll() is None
                time.sleep(0.05)
            with urllib.request.urlopen(f"{url}/v1/completions", request.encode(), timeout=120) as reply:
                return json.load(reply)["choices"][0]["text"].strip()
        finally:
            router.terminate()


@pytest.mark.real
def test_setup_brings_the_c_library_and_serve_finds_it_after_a_move(upstream, cli, tmp_path, doctor_home):
    archive = cached(f"newer-glibc-{cpu_engine().name}", pack) / "engine.tar.gz"
    upstream.publish({"ubuntu-x64.tar.gz": archive}, only=True)
    supplements.preload(doctor_home)
    (tmp_path / "models").mkdir()
    tiny.write_tiny_model(model := tmp_path / "models/tiny.gguf")
    env = stand_in_driver(tmp_path, []) | upstream.env

    with cli.started("setup", "--model", model, "--port", spare_port(), "--yes", "--json", env=env) as setup:
        report = setup.report()
        assert (report["selected"]["feed"], report["selected"]["trust"]) == ("upstream", "signed")
        assert "glibc 2.39" in report["selected"]["private_libraries"]
        assert answers_rightly(report["endpoint"]["url"])
        assert setup.stop(signal.SIGINT).code == 0

    moved = doctor_home.rename(tmp_path / "moved")
    with cli.started("serve", "--json", env=env | {"DOCTOR_HOME": str(moved)}) as serve:
        assert answers_rightly(serve.report()["endpoint"]["url"])
        engine = engine_of(serve)
        program, engine_env = engine.exe(), engine.environ()
        system = [each.path for each in engine.memory_maps() if re.search(r"/(libc|libm|libgomp|ld-.*)\.so", each.path)]
        assert len(system) == 4 and all(path.startswith(str(moved)) for path in system)
        assert serve.stop(signal.SIGINT).code == 0
    assert "/private/" not in engine_env.get("LD_LIBRARY_PATH", "")
    assert routed_answer(program, engine_env, model) == tiny.expected_answer()
    (original,) = moved.glob("installs/*/files/*/llama-server")
    assert "GLIBC_2.38" in subprocess.run([original], env=engine_env, capture_output=True, text=True).stderr


def test_the_plan_counts_the_c_library_that_a_cuda_release_needs(upstream, cli, tmp_path):
    upstream.publish()
    done = cli("setup", "--engine-only", "--dry-run", "--json", env=stand_in_driver(tmp_path) | upstream.env)
    selected, listed = done.json["selected"], supplements.bundled_supplements().values()
    assert (selected["feed"], selected["backend"]) == ("upstream", "cuda")
    brought = [each for each in listed if each.label in selected["private_libraries"]]
    assert {"glibc", "libstdc++", "libgomp"} <= {each.name for each in brought}
    extra = sum(each.offer.package.download_size for each in brought)
    assert done.json["plan"]["download"] == selected["download_size"] + extra
