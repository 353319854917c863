"""From what was seen of an app to its place, its cause and its fix."""

import functools
import re

import pytest
from msgspec.structs import replace

from doctor.diagnosis.apps.survey import judge_apps
from doctor.diagnosis.apps.verdicts import closing_line
from doctor.diagnosis.examination import diagnose
from doctor.evidence.app import App, Backend, Build, Holder
from doctor.evidence.apps.flags import told
from doctor.evidence.snapshot import Host, Snapshot
from engine.driver.records import Card, CudaDevice, CudaProbe, NvmlProbe
from engine.models.gguf.local import local_model
from tests.engine.models import sparse

GB = 10**9
CUDA = Build(backends=(Backend(name="cuda", path="/app/libggml-cuda.so", loaded=True),), cpu_features=("avx", "avx2"))


@pytest.fixture(scope="module")
def load(dense_model):
    shapes = {"dense": local_model(dense_model).shape}
    shapes["moe"] = local_model(sparse.moe_30b(dense_model.with_name("moe.gguf"))).shape

    def made(flags="", kind="dense", env=None, **seen):
        return replace(told(flags.split(), env or {}).load, name="model", shape=shapes[kind], pid=7, **seen)

    return made


def judged(app, *, free=25, vram=25, holders=(), system="linux", cuda=13000, arch="sm_89"):
    """On a machine with one card. Sizes are GB."""
    gpu = {"index": 0, "name": "RTX", "arch": arch, "uuid": "GPU-1", "vram": vram * GB, "vram_free": int(free * GB)}
    snapshot = Snapshot(
        host=Host(platform=f"{system}-x86_64", cpu_features=("avx", "avx2"), ram=64 * GB),
        cuda=CudaProbe(api_version=cuda, devices=(CudaDevice(**gpu, passed=("jit",)),)),
        nvml=NvmlProbe(driver="580.65.06", cards=(Card(**gpu),)),
        apps=(app,),
        holders=holders,
    )
    return judge_apps(diagnose(snapshot))


def running(*loads, engine="llama.cpp", **facts):
    return App(**{"engine": engine, "pid": 7, "build": CUDA, "gpu_open": True, "loads": loads, **facts})


def words(app, **machine):
    """The one finding about the app, as text."""
    (finding,) = judged(app, **machine)[1][0].findings
    severity = "info" if finding.severity == "info" else "fault"
    return "\n".join([f"{severity} {finding.id}", finding.summary, finding.fix.text, *finding.fix.commands])


def says(text, *patterns):
    for pattern in patterns:
        assert re.search(pattern, text), text


@pytest.mark.parametrize("spelling", ["-ngl 3", "--n-gpu-layers 3", "--n_gpu_layers=3", "-ngl 99 -ngl 3"])
def test_a_limit_in_the_flags_is_the_cause_where_there_is_room(load, spelling):
    says(words(running(load(f"{spelling} -c 4096")), free=23), "partial-offload", "3 of 65", "`-ngl 999` in place of")


def test_a_limit_is_not_blamed_where_lifting_it_would_run_out_of_memory(load):
    text = words(running(load("-ngl 20 -c 4096")), vram=8, free=1)
    assert "too large" in text and "999" not in text


@pytest.mark.parametrize("seen", [{"mapped_layers": 9 * GB}, {"vram": 23 * GB}], ids=["mapping", "driver"])
def test_a_long_context_is_named_with_one_that_fits(load, seen):
    text = words(running(load("-c 131072", **seen)), vram=28, free=3)
    fitting = int(re.search(r"`-c (\d+)`", text)[1])
    assert 8192 <= fitting <= 32768
    assert not judged(running(load(f"-c {fitting} -ngl 99")), vram=28, free=1)[1][0].findings


def test_what_fills_the_card_is_named(load):
    holders = (Holder(pid=99, name="blender", vram=15 * GB), Holder(pid=7, name="llama-server", vram=9 * GB))
    app = running(load("-c 4096", mapped_layers=11 * GB, vram=9 * GB))
    says(words(app, free=1, holders=holders), r"blender \(process 99\) holds", "Stop blender")
    # Where the driver lists no process, or those of another namespace.
    says(words(running(load("-c 4096", mapped_layers=11 * GB)), free=1), "Something else holds")
    # A mapping that spans the file does not show how much of the card is the engine's own.
    assert "holds" not in words(running(load("-c 4096", mapped_layers=19 * GB)), free=1).splitlines()[1]


def test_a_model_that_was_placed_while_the_card_was_full(load):
    says(
        words(running(load("-c 4096", mapped_layers=11 * GB, vram=9 * GB)), free=16), "would fit now", "start it again"
    )


def test_experts_on_the_cpu_are_a_fault_only_where_they_would_fit(load):
    app = running(load("--cpu-moe -ngl 99 -c 4096", "moe", vram=2 * GB))
    says(words(app, free=23), "fault engine.partial-offload", "without `--cpu-moe`")
    says(words(app, vram=8, free=6), "info engine.partial-offload")
    assert not judged(running(load("--cpu-moe -ngl 99 -c 4096")), free=4)[1][0].findings, "it has no experts"


def test_feed_forward_on_the_cpu_is_seen_and_named(load):
    app = running(load("-ngl 99 -ncffn 20 -c 4096", vram=12 * GB))
    says(words(app, free=12), "fault engine.partial-offload", "without `-ncffn 20`")
    says(words(app, vram=13, free=1), "info engine.partial-offload")
    idle = running(load("-ngl 99 -ncffn 20 -c 4096", "moe"))
    assert not judged(idle, free=4)[1][0].findings, "it has no dense feed-forward"


def test_an_engine_that_fills_its_card_is_healthy_and_another_program_is_named(load):
    app = running(load("-c 8192", mapped_layers=0, vram=24 * GB))
    examination, apps = judged(app, free=1, holders=(Holder(pid=7, name="llama-server", vram=24 * GB),))
    assert not examination.findings and closing_line(examination, apps) is None
    (full,) = judged(running(state="idle"), free=1, holders=(Holder(pid=9, name="game", vram=24 * GB),))[0].findings
    assert (full.id, full.evidence) == ("memory.vram", ("game (process 9) holds 24.0 GB",))


def test_a_place_that_nothing_shows_is_not_called_healthy(load):
    examination, apps = judged(running(load("-c 4096")))
    assert apps[0].models[0].place == "unknown" and "not seen" in closing_line(examination, apps)
    absurd = replace(load(), shape=replace(load().shape, output_weights=10**400), mapped_layers=GB)
    assert judged(running(absurd))[1][0].models[0].place == "unknown"


@pytest.mark.parametrize(
    ("system", "facts", "command"),
    [
        ("linux", {"service": "ollama.service"}, r'Environment="OLLAMA_CONTEXT_LENGTH=\d+".*ollama.service.d/'),
        ("linux", {}, r"shell that starts[\s\S]*export OLLAMA_CONTEXT_LENGTH=\d+"),
        ("windows", {}, r"SetEnvironmentVariable\('OLLAMA_CONTEXT_LENGTH', '\d+', 'User'\)"),
        ("macos", {}, r"launchctl setenv OLLAMA_CONTEXT_LENGTH \d+"),
    ],
)
def test_ollama_is_advised_in_its_own_terms(load, system, facts, command):
    app = running(load(context=131072, size=54 * GB, on_gpu=24 * GB), engine="ollama", **facts)
    text = words(app, vram=28, free=3, system=system)
    says(text, "partial-offload", command)
    assert not re.search("-ngl|`-c", text)


def test_the_cpu_chosen_on_purpose_is_no_fault(load):
    on_cpu = functools.partial(running, gpu_open=False)
    for app in (
        on_cpu(load("-ngl 0")),
        on_cpu(load(env={"LLAMA_ARG_DEVICE": "none"})),
        on_cpu(load("--usecpu"), engine="koboldcpp"),
        on_cpu(load(), env={"CUDA_VISIBLE_DEVICES": "-1"}),
        on_cpu(load(size=GB, on_gpu=0), engine="ollama", env={"OLLAMA_LLM_LIBRARY": "cpu_avx2"}),
    ):
        assert words(app).startswith("info ")


def unloaded(**facts):
    return Build(backends=(Backend(**{"name": "cuda", "path": "/app/x.so", "loaded": False, **facts}),))


@pytest.mark.parametrize(
    ("facts", "patterns"),
    [
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, ["fault device.hidden", "unset CUDA_VISIBLE_DEVICES"]),
        (
            {"build": Build(backends=()), "env": {"CUDA_VISIBLE_DEVICES": ""}},
            ["no GPU code", "CUDA build.*-DGGML_CUDA=ON`.$"],
        ),
        ({"build": unloaded(name="hip")}, [r"GPU code \(hip\) is not for RTX"]),
        ({"build": unloaded(missing=("libcublas.so.12",))}, ["missing-library", "libcublas.so.12", "cudart|runtime"]),
        ({"build": unloaded(glibc="2.38")}, ["loader.glibc", "2.38"]),
        ({"build": unloaded(archs=("sm_120",))}, ["arch.no-kernel-image"]),
        ({"build": unloaded(), "engine": "koboldcpp"}, ["set to use its CPU code", "--usecublas"]),
        ({"build": unloaded(), "engine": "lm-studio"}, ["lms runtime select"]),
        ({"build": Build(backends=()), "engine": "llama-cpp-python"}, ["CMAKE_ARGS=-DGGML_CUDA=on .*-m pip install"]),
        ({"libcuda": "/cuda/stubs/libcuda.so", "env": {"LD_LIBRARY_PATH": "/a:/cuda/stubs"}}, ["stub", "PATH=/a$"]),
        ({"build": unloaded(name="vulkan", loaded=True), "env": {"VK_DRIVER_FILES": "/x"}}, ["unset VK_DRIVER_FILES"]),
        ({}, ["found no GPU", "doctor check --pid 7"]),
    ],
)
def test_why_a_model_is_on_the_cpu(load, facts, patterns):
    says(words(running(load(), gpu_open=False, **facts)), *patterns)


def test_a_hidden_gpu_beats_the_flags_though_the_driver_is_open(load):
    says(words(running(load("-ngl 3"), env={"CUDA_VISIBLE_DEVICES": ""})), "device.hidden")
    vulkan = functools.partial(running, load(mapped_layers=0), build=unloaded(name="vulkan", loaded=True))
    says(words(vulkan(env={"GGML_VK_VISIBLE_DEVICES": ""})), "device.hidden")
    for harmless in ({"GGML_VK_VISIBLE_DEVICES": "1"}, {"CUDA_VISIBLE_DEVICES": ""}):
        assert not judged(vulkan(env=harmless))[1][0].findings


def test_slow_cpu_code_matters_only_where_the_cpu_has_work(load):
    slow = replace(CUDA, cpu_features=("pni",))
    assert not judged(running(load("-ngl 99"), build=slow))[1][0].findings
    found = judged(running(load("-ngl 20"), build=slow), vram=8, free=1)[1][0].findings
    assert {each.id for each in found} == {"engine.partial-offload", "engine.slow-build"}


def test_settings_that_keep_the_cache_or_weights_in_ram(load):
    says(words(running(load("-ngl 99 -nkvo"))), "partial-offload", "without `-nkvo`")
    assert judged(running(load("-ngl 99 -nkvo")))[1][0].models[0].words.endswith("its cache in RAM")
    says(words(running(told(["--cpu-offload-gb", "8"], {}).load, engine="vllm")), "without `--cpu-offload-gb 8`")


@pytest.mark.parametrize(("arch", "wheel"), [("sm_89", "cu128"), ("sm_70", "cu126"), ("sm_61", "cu126")])
def test_a_torch_that_is_newer_than_the_driver(arch, wheel):
    app = App(engine="pytorch", program="/my env/python", state="installed", build=unloaded(min_cuda=(13, 0)))
    says(words(app, cuda=12080, arch=arch), "driver.too-old", f"--python '/my env/python' .*--torch-backend {wheel}")


def test_an_engine_too_old_for_the_model():
    known = replace(CUDA, model_archs=("llama",))
    says(words(running(state="installed", build=known, wanted_arch="gemma4")), "model.unsupported", "gemma4")
    says(words(running(state="idle", engine="ollama", refused_arch="gemma4")), "gemma4", "[Uu]pdate ollama")
    assert not judged(running(state="installed", build=known, wanted_arch="llama"))[1][0].findings


@pytest.mark.parametrize("spelling", ["-t 64", "--threads=64", "--n_threads 64"])
def test_more_threads_than_cpus_are_named_where_the_cpu_has_work(load, spelling):
    on_cpu = running(load(f"{spelling} --device none", cpus=2))
    crowded = next(each for each in judged(on_cpu)[1][0].findings if each.severity == "warning")
    says(
        f"{crowded.summary} {crowded.evidence} {crowded.fix.text}",
        "64 threads, and can run only 2 at once",
        spelling,
        "`-t` to 2 or",
    )


@pytest.mark.parametrize(("flags", "cpus"), [("-t 64 -ngl 99", 2), ("-t 64 --device none", 64), ("--device none", 2)])
def test_threads_that_have_cpus_or_no_work_are_no_fault(load, flags, cpus):
    app = running(load(f"{flags} -c 4096", cpus=cpus, mapped_layers=0))
    assert {each.severity for each in judged(app)[1][0].findings} <= {"info"}
