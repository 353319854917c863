"""`doctor check` on real processes, on a simulated machine with an RTX 4090."""

import os
import shutil
import sys

from doctor.evidence.system.host import probe_host
from engine.proving.tiny import write_tiny_model
from tests.support import engines
from tests.support.cli import DOCTOR
from tests.support.materials import need
from tests.support.ports import spare_port

CHECK = [DOCTOR, "check", "--json"]
SECRET = "correct-horse-battery"


def by_name(pids, result):
    running = {entry["pid"]: entry for entry in result.json["running"]}
    return {name: running.get(pid) for name, pid in pids.items()}


def ids(entry):
    return [finding["id"] for finding in entry["findings"]]


def test_each_running_engine_is_placed_and_its_cause_named(scenario, cuda_build, dense_model, tmp_path):
    bare, lacking, upgraded = (shutil.copytree(cuda_build, tmp_path / name) for name in ("bare", "lacking", "upgraded"))
    (bare / "libggml-cuda.so").unlink()
    (lacking / "runtime").mkdir()
    (lacking / "libcudart.so.77").rename(lacking / "runtime/libcudart.so.77")

    def engine(*flags, build=cuda_build, **env):
        return {"command": [build / "llama-server", "-m", dense_model, "-c", "4096", *flags], "env": env}

    programs = {
        "healthy": engine("--api-key", SECRET, HF_TOKEN=SECRET),
        "few": engine("-ngl", "3"),
        "fitted": engine(KEPT_BYTES="9000000000"),
        "bare": engine(build=bare),
        "lacking": engine(build=lacking),
        "hidden": engine(CUDA_VISIBLE_DEVICES=""),
        "meant": engine("--device", "none"),
        "old": engine(build=upgraded),
        "bystander": {"command": ["sh", "-c", "echo ready; sleep 200", dense_model]},
    }
    upgrade = ["install", cuda_build / "llama-server", upgraded / "llama-server"]
    saved = tmp_path / "snapshot.json"
    pids, (_, plain, elsewhere, one, healthy) = scenario(
        {},
        programs,
        upgrade,
        [*CHECK, "--save", saved],
        [DOCTOR, "check", "--from", saved],
        [*CHECK, "--pid", "{bare}"],
        [DOCTOR, "check", "--pid", "{healthy}"],
    )

    seen = by_name(pids, plain)
    assert seen.pop("bystander") is None
    assert {name: (entry["models"][0]["place"], *ids(entry)) for name, entry in seen.items()} == {
        "healthy": ("gpu",),
        "few": ("split", "engine.partial-offload"),
        "fitted": ("split", "engine.partial-offload"),
        "bare": ("cpu", "engine.cpu-fallback"),
        "lacking": ("cpu", "loader.missing-library"),
        "hidden": ("cpu", "device.hidden"),
        "meant": ("cpu", "engine.cpu-fallback"),
        "old": ("gpu", "engine.stale-server"),
    }
    assert {entry["engine"] for entry in seen.values()} == {"llama.cpp"}
    assert seen["meant"]["findings"][0]["severity"] == "info"
    assert seen["lacking"]["findings"][0]["fix"]["env"] == {"LD_LIBRARY_PATH": str(lacking / "runtime")}
    assert (plain.code, plain.errors) == (0, [])
    assert SECRET not in plain.out + saved.read_text()
    assert "3 of 65 layers on the GPU" in elsewhere.out and "Healthy" not in elsewhere.out
    assert (one.code, one.errors, len(one.json["running"])) == (1, ["engine.cpu-fallback"], 1)
    assert healthy.code == 0 and "all on the GPU" in healthy.out and "Healthy" in healthy.out


def test_a_cpu_only_ollama_and_llama_cpp_beside_a_4090(scenario, tmp_path):
    root = engines.cpu_engine("ollama")
    ollama, server, model = root / "bin/ollama", engines.cpu_engine() / "bin/llama-server", tmp_path / "tiny.gguf"
    write_tiny_model(model)
    (tmp_path / "Modelfile").write_text(f"FROM {model}\n")
    env = {"OLLAMA_HOST": f"127.0.0.1:{spare_port()}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    client = ["env", *map("=".join, env.items()), ollama]
    programs = {
        "ollama": {"command": [ollama, "serve"], "env": env, "ready": "inference compute"},
        "llama": {"command": [server, "-m", model, "--port", str(spare_port())], "ready": "server is listening"},
    }
    pids, (idle, made, loaded, busy, installed) = scenario(
        {},
        programs,
        CHECK,
        [*client, "create", "tiny", "-f", tmp_path / "Modelfile"],
        [*client, "run", "tiny", ""],
        CHECK,
        [*CHECK, "--app", root],
    )

    assert (made.code, loaded.code) == (0, 0), made.err + loaded.err
    before, after = by_name(pids, idle), by_name(pids, busy)
    assert (before["ollama"]["state"], ids(before["ollama"])) == ("idle", ["engine.cpu-fallback"])
    assert len(busy.json["running"]) == 2, "a runner is part of its server"
    assert after["ollama"]["version"] == engines.bundled_offer("ollama").package.version
    assert [(each["name"], each["place"]) for each in after["ollama"]["models"]] == [("tiny:latest", "cpu")]
    (finding,) = after["ollama"]["findings"]
    assert "no GPU code" in finding["summary"] and "ollama" in finding["fix"]["text"]
    assert "cmake" not in str(finding) and "-DGGML" not in str(finding)
    assert "engine.slow-build" in ids(after["llama"])
    assert installed.errors == ["engine.cpu-fallback"]


def test_real_engines_that_waste_the_cpu(scenario, tmp_path):
    need("avx" in probe_host().cpu_features, "a CPU with AVX")
    root = engines.cpu_engine("ollama")
    server, model = engines.cpu_engine() / "bin/llama-server", tmp_path / "tiny.gguf"
    write_tiny_model(model)
    (tmp_path / "Modelfile").write_text(f"FROM {model}\n")
    (tmp_path / "bin").mkdir()
    alone = shutil.copy(root / "bin/ollama", tmp_path / "bin")
    shutil.copytree(root / "lib", tmp_path / "lib", symlinks=True, ignore=shutil.ignore_patterns("ollama"))
    env = {"OLLAMA_HOST": f"127.0.0.1:{spare_port()}", "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    client = ["env", *map("=".join, env.items()), alone]
    on_one_cpu = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    crowded = [*on_one_cpu, server, "-m", model, "-t", "3", "--no-warmup", "--port", str(spare_port())]
    programs = {
        "ollama": {"command": [alone, "serve"], "env": env, "ready": "inference compute"},
        "llama": {"command": crowded, "ready": "server is listening"},
    }
    steps = [*client, "create", "tiny", "-f", tmp_path / "Modelfile"], [*client, "run", "tiny", ""]
    pids, (*_, checked) = scenario({}, programs, *steps, CHECK)

    said = {name: str(entry["findings"]) for name, entry in by_name(pids, checked).items()}
    assert "the build does not use it" in said["ollama"] and "lib/ollama" in said["ollama"]
    assert "3 threads, and can run only 1 at once" in said["llama"]


def test_a_process_of_another_user_is_listed_as_not_seen(scenario, cuda_build):
    program = "/run/shared/llama-server"
    as_ollama = f"cp {cuda_build}/llama-server {program}; exec setpriv --reuid 997 --regid 997 --clear-groups {program}"
    without_rights = ["setpriv", "--bounding-set", "-sys_ptrace", "--inh-caps", "-all"]
    pids, (plain, view) = scenario(
        {},
        {"other": {"command": ["sh", "-c", as_ollama]}},
        [*without_rights, *CHECK],
        [*without_rights, DOCTOR, "check"],
    )

    entry = by_name(pids, plain)["other"]
    assert (entry["state"], ids(entry), plain.code) == ("unseen", ["engine.unseen"], 0)
    assert "was not seen" in view.out and "Healthy" not in view.out


def test_a_stopped_service_is_judged_by_the_program_that_it_would_start(scenario, cuda_build, tmp_path):
    program = shutil.copy(cuda_build / "llama-server", tmp_path)
    unit = {
        "/run/lab/units/llm.service": f"LoadState=loaded\nExecStart={{ path={program} ; argv[]={program} -c 9 ; }}\n"
    }
    _, (service,) = scenario({"files": unit}, {}, [*CHECK, "--service", "llm"])

    assert service.errors == ["engine.cpu-fallback"]
    assert [(each["program"], each["service"]) for each in service.json["installed"]] == [(program, "llm.service")]


def test_an_engine_in_a_container_without_the_gpu(scenario, cuda_build, dense_model, tmp_path):
    root = tmp_path / "container"
    shutil.copytree(cuda_build, root / "app")
    for name in ("usr", "dev"):
        (root / name).mkdir()
    for name in ("lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "model.gguf").hardlink_to(dense_model)
    enter = f"mount --rbind /usr {root}/usr && exec chroot {root} /app/llama-server -m /model.gguf"
    programs = {"inside": {"command": ["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", enter]}}
    _, (one,) = scenario({}, programs, [*CHECK, "--pid", "{inside}"])

    (entry,) = one.json["running"]
    assert one.errors == ["container.no-gpu"] and "--gpus all" in one.json["findings"][0]["fix"]["text"]
    assert (entry["container"] is not None, entry["program"]) == (True, "/app/llama-server")
    assert entry["models"][0]["place"] == "cpu"


def test_python_with_a_cpu_only_torch_is_known_by_its_files(scenario, cuda_build, tmp_path):
    torch = tmp_path / "env/lib/python3.11/site-packages/torch"
    (torch / "lib").mkdir(parents=True)
    (tmp_path / "env/bin").mkdir()
    (tmp_path / "env/bin/python").symlink_to(sys.executable)
    (torch / "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    (torch / "version.py").write_text("__version__ = '2.7.1+cpu'\ncuda: Optional[str] = None\n")
    library = shutil.copy(cuda_build / "libcudart.so.77", torch / "lib/libtorch_cpu.so")
    code = f"import ctypes, time; ctypes.CDLL({str(library)!r}); print('ready', flush=True); time.sleep(200)"
    programs = {"script": {"command": [sys.executable, "-IS", "-c", code]}}
    _, (running, installed) = scenario({}, programs, CHECK, [*CHECK, "--app", tmp_path / "env/bin/python"])

    assert [entry["engine"] for entry in running.json["running"]] == ["pytorch"]
    assert (running.code, installed.code) == (0, 1)
    for result in (running, installed):
        finding = result.json["findings"][0]
        assert "2.7.1+cpu" in finding["summary"] and "cu130" in finding["fix"]["text"]
        assert f"--python {tmp_path}/env/bin/python" in finding["fix"]["commands"][0]
        assert "llama" not in str(finding["fix"])
    assert not (tmp_path / "imported").exists()
