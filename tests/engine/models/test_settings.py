"""Planning from settings, on the shapes of real models."""

import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from engine.adapters.base import Sizing
from engine.adapters.llama_cpp import LlamaCpp
from engine.models.gguf.header import Tensor
from engine.models.gguf.local import local_model
from engine.models.gguf.shape import shape_of
from engine.models.memory.companions import companions_of
from engine.models.memory.job import Build, Correction, Job
from engine.models.memory.placement import place
from engine.models.memory.plan import plan, plan_job
from engine.models.memory.pools import usable_ram
from engine.models.memory.settings import FITTED, Settings
from engine.serving.sizing import corrected, stepped_down
from feed.base.findings import errors
from feed.hardware.device import Access, Device
from feed.hardware.target import Target
from tests.engine.models import sparse
from tests.support.models import MODELS, recommend

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return functools.cache(lambda name: local_model(getattr(sparse, name)(folder / f"{name}.gguf")))


def hopper(free_gib, ram_gib=125, **facts):
    """As a probe finds it: less the 527 MiB that opening the card takes."""
    access = (Access(backend="cuda", selector="0"),)
    free = int(free_gib * GIB) - 527 * MIB
    gpu = Device(arch="sm_90", vram=80 * GIB, vram_free=free, bandwidth=4800 * 10**9, access=access)
    return Target(platform="linux-x86_64", gpus=(gpu,), ram=ram_gib * GIB, **facts)


def flags(text):
    return LlamaCpp().parse(text.split())


# What llama-server 12651 said that it would allocate on a device, in MiB. See docs/testing.md for how it was asked.
@pytest.mark.parametrize(
    ("name", "given_flags", "allocated"),
    [
        ("moe_30b", "-c 8192 -ngl 999 -ncmoe 20 -ub 4096", 11277),
        ("moe_30b", "-c 8192 -ngl 999 -ncmoe 19 -ub 2048", 11245),
        ("moe_30b", "-c 65536 -ngl 999 -ub 2048", 22990),
        ("dense_32b", "-c 8192 -ngl 36 -ub 1024", 11159),
        ("dense_32b", "-c 16384 -ngl 999 -ub 2048", 22080),
        ("latent_30b", "-c 8192 -ngl 999 -ncmoe 18 -ub 2048", 11208),
        ("latent_30b", "-c 65536 -ngl 999 -ub 2048", 19901),
        ("windowed_27b", "-c 8192 -ngl 43 -ub 512 -np 1", 11155),
        ("windowed_27b", "-c 65536 -ngl 999 -ub 2048 -np 1", 21801),
    ],
)
def test_the_estimate_is_what_the_server_allocates(real, name, given_flags, allocated):
    job = Job(real(name), hopper(80))
    settings = plan_job(job, flags(given_flags)).settings
    assert place(job, settings).buffers_in_vram[0] / MIB == pytest.approx(allocated, rel=0.005)


# Measured on an H200, with weights of this shape.
@pytest.mark.parametrize(("given_flags", "used"), [("-ub 512", 19.50e9), ("-ub 4096 -np 1", 20.30e9)])
def test_the_planned_vram_is_what_a_card_showed(real, given_flags, used):
    planned = plan(real("moe_30b"), hopper(24), flags(f"-c 16384 {given_flags}"))
    assert planned.vram == pytest.approx(used, rel=0.01)
    assert 201 / 1.25 < planned.speed.tokens_per_second < 221 * 1.25 and not planned.speed.assumed


# Measured on an H200 with 24 GiB free.
@pytest.mark.parametrize(("name", "answered"), [("moe_30b", 223.2), ("dense_32b", 69.6), ("latent_30b", 168.5)])
def test_the_expected_speed_is_what_a_card_showed(real, name, answered):
    assert plan(real(name), hopper(24)).speed.tokens_per_second == pytest.approx(answered, rel=0.15)


# The same with 12 GiB free, beside cores that read 99.5 GB/s, and added up 42.3.
@pytest.mark.parametrize(("name", "answered"), [("moe_30b", 61.3), ("dense_32b", 5.4), ("latent_30b", 67.8)])
def test_the_expected_speed_is_what_a_card_and_a_cpu_showed(real, name, answered):
    target = replace(hopper(12), ram_bandwidth=48_600_000_000)
    assert plan(real(name), target).speed.tokens_per_second == pytest.approx(answered, rel=0.25)


# The weights that the same server's own fit put on a device with that much free, at a context of 8,192.
@pytest.mark.parametrize(
    ("name", "its_own_mib", "micro_batch"),
    [("moe_30b", 9773, 2048), ("dense_32b", 9312, 1024), ("latent_30b", 10120, 2048)],
)
def test_with_12_gib_more_stays_on_the_gpu_than_by_the_engine_s_own_fit(real, name, its_own_mib, micro_batch):
    job = Job(real(name), hopper(12), correction=Correction(vram=(0,)))
    planned, shape = plan_job(job, Settings(cpu_dense_layers=0)), job.model.shape
    assert shape.weights - shape.input_weights - place(job, planned.settings).host_weights > its_own_mib * MIB
    assert 11.5 * GIB < planned.vram < 12 * GIB - 192 * MIB
    assert (planned.context, planned.settings.micro_batch, planned.settings.load_mode) == (8192, micro_batch, "none")


@pytest.mark.parametrize("free", [8, 10, 11.9, 12, 14, 16])
def test_a_larger_batch_costs_one_layer_s_experts_at_most_unless_they_are_cached(real, free):
    model, target = real("moe_30b"), hopper(free)
    planned, small = plan(model, target), plan(model, target, flags("-ub 512"))
    assert planned.settings.micro_batch == 2048 and planned.cpu_expert_layers <= small.cpu_expert_layers + 1
    assert plan(model, target, Settings(expert_cache_mib=FITTED)).settings.micro_batch == 4096


def test_a_dense_model_keeps_its_attention_on_the_gpu_where_that_is_expected_to_be_faster(real):
    model, target = real("dense_32b"), hopper(12)
    planned, by_layers = plan(model, target), plan(model, target, flags("-ncffn 0"))
    assert (planned.gpu_layers, planned.settings.cpu_dense_layers, planned.settings.micro_batch) == (22, 42, 2048)
    assert planned.speed.tokens_per_second > by_layers.speed.tokens_per_second
    assert [each.summary for each in planned.findings] == ["Only 22 of 64 layers fit in VRAM, so answers will be slow."]
    assert not plan(model, target, flags("-ncffn 50")).findings
    assert plan(model, hopper(12, ram_bandwidth=200 * 10**9)).settings.cpu_dense_layers == 42
    # A long cache on the GPU would push out most of the weights.
    assert plan(model, hopper(24), flags("-c 65536 -ncffn -1")).settings.cpu_dense_layers > 50
    assert not plan(model, hopper(24), flags("-c 65536")).settings.cpu_dense_layers
    shared = plan(model, replace(target, gpus=(Device(arch="sm_90", vram=12 * GIB, unified=True),)))
    assert (shared.kind, shared.settings.cpu_dense_layers) == ("layers-on-cpu", None)
    assert not plan(model, target, flags("-ngl 30")).settings.cpu_dense_layers
    assert not plan(model, target, build=LlamaCpp().build("", "-ngl N")).settings.cpu_dense_layers


def test_spare_vram_goes_to_a_larger_batch_a_longer_context_and_free_slots(real):
    settings = plan(real("moe_30b"), hopper(25)).settings
    assert plan(real("moe_30b"), hopper(24)).context == 32768
    assert (settings.context, settings.micro_batch, settings.slots, settings.shared_context) == (65536, 2048, 4, True)
    assert settings.load_mode is None
    windowed = plan(real("windowed_27b"), hopper(24)).settings
    assert (windowed.slots, windowed.checkpoints) == (1, 8)


def test_a_build_is_planned_only_with_what_it_takes(real):
    older = Build(takes=frozenset({"context", "gpu_layers", "cpu_expert_layers", "slots"}), lean=False)
    chosen = plan(real("moe_30b"), hopper(12), build=older).settings.chosen()
    assert (set(chosen), chosen["slots"]) == (older.takes, 1)


def test_the_user_s_flags_count(real):
    model, target = real("dense_32b"), hopper(24)
    long = plan(model, target, flags("-c 131072"))
    assert (long.kind, long.context, long.kv_cache) == ("layers-on-cpu", 131072, 32 * GIB)
    plain, halved = (plan(model, target, flags(f"-c 32768 {more}")) for more in ("", "-ctk q8_0 -ctv q8_0"))
    assert (plain.kind, halved.kind, halved.kv_cache / plain.kv_cache) == ("layers-on-cpu", "gpu", 8.5 / 16)
    assert plan(model, target, flags("-c 0")).context == model.shape.trained_context
    assert plan(model, target, flags("-c 65536 -nkvo")).ram > 16 * GIB
    assert plan(model, target, flags("-ngl 0")).kind == "cpu"
    assert plan(model, hopper(12), flags("-ngl 99 -ncffn 50")).summary.startswith("feed-forward of 50 of 64")


def test_a_cache_of_experts_takes_room_only_while_experts_are_on_the_cpu(real):
    def vram(given_flags):
        return plan(real("moe_30b"), hopper(80), flags(f"-c 8192 -ub 512 {given_flags}")).vram

    assert vram("-cmoe --moe-cache-mib 4096") - vram("-cmoe") == 4 * GIB
    assert vram("-ncmoe 2 --moe-cache-mib 4096") - vram("-ncmoe 2") == 2 * real("moe_30b").shape.blocks[0].experts
    assert vram("--moe-cache-mib 4096") == vram("")
    plain, cached = (plan(real("moe_30b"), hopper(12), flags(f"-ub 4096 --moe-cache-mib {mib}")) for mib in (0, 3240))
    assert cached.cpu_expert_layers - plain.cpu_expert_layers == 10 and "3.4 GB of them cached" in cached.summary


@pytest.mark.parametrize(("name", "setting"), [("moe_30b", "expert_cache_mib"), ("dense_32b", "cpu_dense_layers")])
def test_a_fitted_amount_fills_what_is_free_at_each_start(real, name, setting):
    wanted = Settings(**{setting: FITTED})
    plans = [plan(real(name), hopper(free), wanted) for free in (10, 14)]
    for free, planned in zip((10, 14), plans, strict=True):
        assert (free - 0.6) * GIB < planned.vram < free * GIB and planned.settings.gpu_layers > planned.layers
        assert getattr(planned.settings, setting) > 0 and not errors(planned.findings)
        assert plan(real(name), hopper(free), planned.settings).vram == planned.vram
    assert plans[0].speed.tokens_per_second < plans[1].speed.tokens_per_second
    # Where all of the model fits, or too little of it, the usual plan stands.
    for free in (24, 2):
        assert plan(real(name), hopper(free), wanted) == plan(real(name), hopper(free))


def test_layers_that_are_asked_for_are_kept_with_a_warning_if_they_cannot_fit(real):
    forced = plan(real("dense_32b"), hopper(12), flags("-ngl 99"))
    assert (forced.settings.gpu_layers, [each.severity for each in forced.findings]) == (99, ["warning"])
    assert forced.overflow > 5 * GIB
    assert plan(real("moe_30b"), hopper(12), flags("-ngl 99")).kind == "experts-on-cpu"


def test_slots_cost_a_window_each(real):
    one, four = (plan(real("windowed_27b"), hopper(80), flags(f"-c 32768 -ub 512 -np {n}")).kv_cache for n in (1, 4))
    assert four - one == 52 * 3 * 1024 * 16 * 256 * 2


def test_a_projector_and_a_draft_model_take_room(real, tiny):
    def vram(given_flags):
        wanted = flags(f"-c 8192 -ub 512 {given_flags}")
        return plan_job(Job(real("moe_30b"), hopper(80), companions=companions_of(wanted)), wanted).vram

    draft = real("dense_32b")
    assert vram(f"-md {draft.path}") - vram("") > draft.shape.weights + 2 * GIB
    assert vram(f"--mmproj {tiny}") - vram("") > tiny.stat().st_size
    assert vram("--mmproj missing.gguf -md missing.gguf") == vram("")


def test_the_prompt_cache_is_bounded_by_spare_ram_and_counted(real):
    roomy, tight = (plan(real("moe_30b"), hopper(12, ram)) for ram in (125, 10))
    assert roomy.settings.prompt_cache_mib > 5 * tight.settings.prompt_cache_mib > 0
    assert roomy.ram - tight.ram == (roomy.settings.prompt_cache_mib - tight.settings.prompt_cache_mib) * MIB
    assert plan(real("moe_30b"), hopper(12, 10), flags("-cram 8192")).kind == "does-not-fit"


def test_threads_are_named_only_where_fewer_cores_may_be_used(real):
    threads = [plan(real("moe_30b"), hopper(12, core_limit=limit)).settings.threads for limit in (None, 3)]
    assert threads == [None, 3]


def test_a_refusal_s_numbers_add_up():
    (refusal,) = plan(MODELS["deepseek-v4-flash:q2"], hopper(24, 64)).findings

    def gigabytes(text):
        return [float(number) / (1000 if unit == "M" else 1) for number, unit in re.findall(r"([\d.]+) ([GM])B", text)]

    ram, vram, short, usable = gigabytes(refusal.summary)
    parts, (whole, kept_back) = map(gigabytes, refusal.evidence[:2])
    assert (ram - usable, sum(parts), whole - kept_back) == pytest.approx((short, ram + vram, usable), abs=0.2)


@given(
    st.sampled_from(sorted(MODELS)),
    st.lists(st.integers(1, 48), max_size=3),
    st.builds(
        Settings,
        context=st.none() | st.integers(1, 300_000),
        **dict.fromkeys(("gpu_layers", "cpu_expert_layers", "cpu_dense_layers"), st.none() | st.integers(0, 100)),
        **dict.fromkeys(("slots", "batch", "micro_batch"), st.none() | st.integers(1, 5000)),
        tensor_split=st.none() | st.lists(st.integers(0, 5), min_size=1, max_size=4).map(tuple),
        key_type=st.sampled_from([None, "q4_0", "new"]),
        cache_on_gpu=st.none() | st.booleans(),
    ),
)
def test_a_plan_keeps_what_was_asked_for_and_plans_the_same_again(id, vram, wanted):
    target = replace(hopper(1), gpus=tuple(Device(arch="sm_89", vram=size * GIB) for size in vram))
    planned = plan(MODELS[id], target, wanted)
    assert planned.settings.merged(wanted) == planned.settings
    if planned.kind != "does-not-fit":
        assert planned.ram <= usable_ram(target.ram) and planned.speed.tokens_per_second > 0
        again = plan(MODELS[id], target, planned.settings)
        assert (again.settings, again.vram, again.ram) == (planned.settings, planned.vram, planned.ram)


@pytest.mark.parametrize(
    ("architecture", "attention", "cached_layers"),
    [
        ("llama", "GQA", 8),
        ("not-yet-known", "GQA", 8),
        ("deepseek2", "MLA", 8),
        ("gemma3", "GQA, sliding window", 8),
        ("gemma4", "GQA, sliding window", 6),
        ("qwen35", "GQA, recurrent layers", 2),
        ("qwen4exp", "GQA, recurrent layers", 2),
        ("mamba2", "none (recurrent)", 0),
        ("bert", "bidirectional, with no cache", 0),
    ],
)
def test_the_cache_goes_by_architecture_though_the_header_has_every_key(architecture, attention, cached_layers):
    keys = {"block_count": 8, "embedding_length": 256, "full_attention_interval": 4, "ssm.inner_size": 64}
    keys |= {"ssm.state_size": 16, "attention.compress_ratios": (4,) * 8, "attention.key_length_mla": 64}
    keys |= {"attention.sliding_window": 128, "attention.sliding_window_pattern": 2, "attention.shared_kv_layers": 2}
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | {"general.architecture": architecture}
    shape = shape_of(metadata, [Tensor(f"blk.{n}.attn_q.weight", (1,), "F16", 2) for n in range(8)], "model")
    assert (shape.attention, sum(block.kv_per_token > 0 for block in shape.blocks)) == (attention, cached_layers)


@pytest.mark.parametrize(
    ("more_mib", "free_mib", "layers_moved"), [(0, 11761, 0), (1000, 11761, 3), (0, 11000, 3), (-700, 11761, -2)]
)
def test_the_engine_s_word_corrects_the_plan(real, more_mib, free_mib, layers_moved):
    job, asked = Job(real("moe_30b"), hopper(12)), []

    def ask(candidate):
        asked.append(place(job, candidate.settings).buffers_in_vram[0] + more_mib * MIB)
        return Sizing(vram=(asked[-1],), free=(free_mib * MIB,))

    _, planned = corrected(job, Settings(), ask)
    sized = Job(job.model, job.target, correction=Correction(vram=(0,)))
    assert planned.cpu_expert_layers - plan_job(sized, Settings()).cpu_expert_layers == layers_moved
    replanned = planned.cpu_expert_layers != plan_job(job, Settings()).cpu_expert_layers
    assert len(asked) == 1 + replanned and asked[-1] < free_mib * MIB


@pytest.mark.parametrize("word", [None, Sizing(), Sizing(vram=(1, 1), free=(1, 1))])
def test_without_a_usable_word_the_estimate_stands(real, word):
    job = Job(real("moe_30b"), hopper(12))
    assert corrected(job, Settings(), lambda _: word) == (job, plan_job(job, Settings()))


def test_stepping_down_gives_up_context_first_and_never_what_was_asked_for(real):
    job = Job(real("moe_30b"), hopper(25))
    plans = [plan_job(job, Settings())]
    for _ in range(2):
        job, lower = stepped_down(job, Settings(), plans[-1])
        plans.append(lower)
    assert [(each.kind, each.context) for each in plans] == [("gpu", 65536), ("gpu", 32768), ("experts-on-cpu", 8192)]
    fixed, job = flags("-c 8192 -ngl 99 -ub 512"), Job(real("dense_32b"), hopper(24))
    assert stepped_down(job, fixed, plan_job(job, fixed)) is None


def test_the_expected_speed_follows_the_bytes_that_a_token_reads(real):
    cpu = Target(platform="linux-x86_64", ram=125 * GIB, ram_bandwidth=20 * 10**9)
    dense, routed = (plan(real(name), cpu).speed for name in ("dense_32b", "moe_30b"))
    assert (round(dense.tokens_per_second), round(routed.tokens_per_second), dense.assumed) == (1, 5, ())
    assert plan(real("moe_30b"), cpu, build=Build(vectorised=False)).speed.tokens_per_second < 2
    assert "assuming RAM that reads 40 GB/s" in plan(real("moe_30b"), replace(cpu, ram_bandwidth=None)).speed.text


@pytest.mark.parametrize(
    ("gigabytes_a_second", "expected"), [(10, "qwen3-0.6b"), (80, "qwen3-30b-a3b"), (400, "qwen3.8-27b")]
)
def test_the_recommendation_follows_the_measured_bandwidth(gigabytes_a_second, expected):
    cpu = Target(platform="linux-x86_64", ram=64 * GIB, ram_bandwidth=gigabytes_a_second * 10**9)
    chosen = recommend("qwen", cpu, accept=lambda model: "35b" not in model.id and "5-4b" not in model.id)
    assert chosen.id.partition(":")[0] == expected
