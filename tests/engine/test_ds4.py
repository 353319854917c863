"""ds4 through the real command line, with a stand-in server on the stand-in driver."""

import pytest

from doctor.flow.serving import answer_speed
from engine.adapters.ds4 import Ds4
from engine.models.gguf.local import local_model
from engine.models.memory.plan import plan
from engine.models.resolve import resolve
from feed.hardware.device import Access, Device
from feed.hardware.target import Target
from tests.support import deepseek4
from tests.support.binaries import cuda_library
from tests.support.hub import Hub
from tests.support.lab import stage, stand_in_driver
from tests.support.own_model_engines import local_setup, moe_model, script
from tests.support.stand_in_engine import engine_runs

pytestmark = pytest.mark.usefixtures("measured_home")

GIB, MIB = 1 << 30, 1 << 20
PROBES_CONTEXT_MIB = 300  # What the stand-in driver takes off the free memory that it reports.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return moe_model(tmp_path_factory.mktemp("ds4") / "flash.gguf", "deepseek4")


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as stand_in:
        yield stand_in


def build(scratch, arch="sm_89", *, recent=True, fault=None):
    backend = "rocm" if arch.startswith("gfx") else "cuda"
    cuda_library(scratch / "ds4" / "libds4.so", [arch])
    script(scratch / "ds4" / "ds4-server", "ds4_server.py", scratch, backend=backend, recent=recent, fault=fault)
    return scratch / "ds4"


def gpus(scratch, model, *kinds):
    """A GPU for each kind, with so much free memory that the model would get that kind of plan on it alone."""

    def kind_with(mib):
        access = (Access(backend="cuda", selector="0"),)
        gpu = Device(arch="sm_89", vram=24 * GIB, vram_free=mib * MIB, access=access)
        target = Target(platform="linux-x86_64", gpus=(gpu,), ram=8 * GIB)
        return plan(shape, target, context=512, build=Ds4().build("")).kind

    shape = local_model(model)
    kinds_by_size = {mib: kind_with(mib) for mib in range(400, 500)}
    sizes = [[mib for mib, found in kinds_by_size.items() if found == kind] for kind in kinds]
    free = [each[len(each) // 2] + PROBES_CONTEXT_MIB for each in sizes]
    return stand_in_driver(scratch, [{"card": "sm_89", "free_mib": mib} for mib in free])


def served(cli, scratch, package, model, env, *more):
    with cli.started(*local_setup(package, "--model", model, "--context", 512, *more), env=env) as running:
        report = running.report()
    assert report["answer"], report["findings"]
    assert report["answer"]["text"] == "Paris"
    (run,) = engine_runs(scratch)
    return report, " ".join(run["arguments"]), run["env"]


def test_an_early_build_serves_a_model_that_fits(cli, tmp_path, model):
    report, line, _ = served(cli, tmp_path, build(tmp_path, recent=False), model, stand_in_driver(tmp_path))
    assert line.startswith(f"--model {model} --host 127.0.0.1 --port ")
    assert line.endswith("--cuda --ctx 512")
    assert "ds4: cuda backend initialized" in str(report["steps"])


def test_experts_that_do_not_fit_are_streamed(cli, tmp_path, model):
    report, line, _ = served(cli, tmp_path, build(tmp_path), model, gpus(tmp_path, model, "experts-on-cpu"))
    assert report["plan"]["flags"] == ["--ctx", "512", "--ssd-streaming"]
    assert line.endswith("--cuda --ctx 512 --ssd-streaming")


def test_the_users_placement_replaces_the_plans(cli, tmp_path, model):
    env = gpus(tmp_path, model, "experts-on-cpu")
    _, line, _ = served(cli, tmp_path, build(tmp_path), model, env, "--", "--gpu-vram", "20")
    assert line.endswith("--cuda --ctx 512 --gpu-vram 20")


def test_a_model_that_needs_two_gpus_is_split(cli, tmp_path, model):
    env = gpus(tmp_path, model, "experts-on-cpu", "experts-on-cpu")
    _, line, seen = served(cli, tmp_path, build(tmp_path), model, env)
    assert line.endswith("--gpu-devices 0,1 --gpu-vram auto")
    assert len(seen["CUDA_VISIBLE_DEVICES"].split(",")) == 2


def test_it_is_shown_only_the_gpu_that_holds_the_model(cli, tmp_path, model):
    env = gpus(tmp_path, model, "layers-on-cpu", "gpu")
    _, line, seen = served(cli, tmp_path, build(tmp_path), model, env)
    assert line.endswith("--cuda --ctx 512")
    assert seen["CUDA_VISIBLE_DEVICES"] == "1"


def test_a_rocm_build_is_told_so(cli, tmp_path, model):
    machine = stage("healthy-amd", tmp_path, lend=[tmp_path, model.parent])
    package = build(tmp_path, "gfx90a", fault="no-device")
    result = cli(*local_setup(package, "--model", model), prefix=machine.prefix, env=machine.env)
    assert result.errors == ["engine.cpu-fallback"]
    assert "--rocm" in engine_runs(tmp_path)[0]["arguments"]


def test_the_cpu_is_used_when_the_users_flags_ask_for_it(cli, tmp_path, model):
    report, line, _ = served(cli, tmp_path, build(tmp_path), model, stand_in_driver(tmp_path), "--", "--cpu")
    assert "--cuda" not in line
    assert "on the CPU" in str(report["steps"])


@pytest.mark.parametrize(("vram", "ram"), [(16, 112), (16, 32), (80, 128)])
def test_the_real_model_is_streamed_from_the_disk_whatever_the_ram(vram, ram):
    target = Target(platform="linux-x86_64", gpus=(Device(arch="sm_120", vram=vram * GIB),), ram=ram * GIB)
    flash = resolve("deepseek-v4-flash:q2", None)
    memory = plan(flash, target, build=Ds4().build(""))
    assert Ds4().refusal(flash) is None
    assert Ds4().render(memory.settings)[2:] == ["--ssd-streaming"]
    assert (memory.findings, memory.cpu_expert_layers) == ((), 43)
    assert "read from the disk" in memory.summary and 0 < memory.buffers < 8 * GIB
    # A token takes six experts of 7 MB in each of 43 layers.
    assert 1.4 < memory.speed.tokens_per_second < 1.7 and "SSD" in memory.speed.text


def test_an_answer_that_comes_in_one_burst_has_no_speed():
    assert answer_speed(3, [137.5, 137.500016]) is answer_speed(1, [2.0]) is answer_speed(0, []) is None
    assert answer_speed(3, [108.0, 118.0, 128.0]) == 0.1


def test_the_generated_model_has_the_real_ones_size(tmp_path):
    generated = local_model(deepseek4.write_flash(tmp_path / "flash.gguf"))
    (tmp_path / "flash.gguf").unlink()
    assert generated.size == pytest.approx(resolve("deepseek-v4-flash:q2", None).size, rel=0.001)


@pytest.mark.parametrize(
    ("recent", "kind", "repo", "name", "cause", "words"),
    [
        (False, "experts-on-cpu", "antirez/deepseek-v4-gguf", "ds4", "memory.vram", "has no --ssd-streaming"),
        (True, "layers-on-cpu", "antirez/deepseek-v4-gguf", "ds4", "memory.vram", "all but the experts"),
        (True, "gpu", "somebody/v4-GGUF", "ds4", "model.unsupported", "made for it"),
        (True, "gpu", "somebody/v4-GGUF", "my-build", "model.unsupported", "made for it"),
    ],
)
def test_what_it_cannot_serve_is_not_downloaded(cli, tmp_path, model, hub, recent, kind, repo, name, cause, words):
    hub.add(repo, {"small.gguf": model.read_bytes()})
    arguments = local_setup(build(tmp_path, recent=recent), "--engine", name, "--model", f"{repo}:small.gguf")
    result = cli(*arguments, "--context", 512, "--no-serve", env=hub.env | gpus(tmp_path, model, kind))
    assert (result.code, result.errors) == (1, [cause])
    assert words in result.err
    assert hub.served < model.stat().st_size / 4


def test_a_family_that_it_lacks_is_refused_offline(cli, tmp_path, hub):
    result = cli(*local_setup(build(tmp_path), "--family", "smollm"), env=hub.env | stand_in_driver(tmp_path))
    assert (result.errors, hub.requests) == (["model.unsupported"], [])
    assert "--model deepseek-v4-flash" in result.err


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("no-usage", "engine.failed", "out of memory"),
        ("no-device", "engine.cpu-fallback", "backend unavailable"),
        ("silent", "engine.cpu-fallback", "reports no GPU back end"),
        ("locked", "engine.failed", "already running (pid 4242)"),
    ],
)
def test_a_build_that_fails_does_not_become_the_engine(cli, tmp_path, model, fault, cause, words):
    result = cli(*local_setup(build(tmp_path, fault=fault), "--model", model), env=stand_in_driver(tmp_path))
    assert (result.code, result.errors) == (1, [cause])
    assert words in result.err
    assert cli("status", "--json").json["active"] is None
