import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import json
from msgspec.structs import replace

from engine.models.choose import choices
from engine.models.memory import footprint
from engine.models.memory.plan import plan
from engine.models.memory.pools import usable_ram
from engine.models.model import Model
from feed.base.failures import BadInput
from feed.base.findings import Finding
from feed.hardware.device import Device
from feed.hardware.target import Target
from tests.support.models import FAMILIES, MODELS, recommend

GIB = 1 << 30


def machine(ram, *vram, **facts):
    gpus = tuple(Device(arch="sm_120", vram=int(size * GIB), vram_free=int((size - 0.3) * GIB)) for size in vram)
    return Target(platform="linux-x86_64", ram=int(ram * GIB), gpus=gpus, **facts)


def test_an_84_gb_moe_model_runs_on_a_16_gb_card_with_its_experts_in_112_gb_of_ram():
    windows = replace(machine(112, 16), platform="windows-x86_64")
    planned = plan(MODELS["deepseek-v4-flash:q2"], windows)
    assert 84e9 < planned.weights < 84 * GIB
    assert (planned.kind, planned.gpu_layers, planned.findings) == ("experts-on-cpu", 43, ())
    assert 36 <= planned.cpu_expert_layers <= 43
    assert recommend("deepseek", windows).id == "deepseek-v4-flash-0731:ud-iq2_xxs"


@pytest.mark.parametrize("host_ram", [112 * GIB, None])
def test_under_wsl2_s_half_it_does_not_and_the_advised_setting_cures_that(host_ram):
    model = MODELS["deepseek-v4-flash:q2"]
    planned = plan(model, machine(56, 16, wsl=True, host_ram=host_ram))
    (finding,) = planned.findings
    assert (planned.kind, finding.id, finding.severity) == ("does-not-fit", "memory.host", "error")
    assert ".wslconfig" in finding.fix.text and "wsl --shutdown" in finding.fix.text
    advised = int(finding.fix.text.split("memory=")[1].split("GB")[0])
    assert advised < 112
    assert plan(model, machine(advised * 0.97, 16, wsl=True)).kind == "experts-on-cpu"


def test_wsl2_is_not_blamed_when_the_whole_computer_is_too_small():
    (finding,) = plan(MODELS["deepseek-v4-flash:q2"], machine(16, 16, wsl=True, host_ram=32 * GIB)).findings
    assert ".wslconfig" not in finding.fix.text and "a machine with" in finding.fix.text


def test_a_cgroup_limit_is_named_with_a_value_that_is_enough():
    model = MODELS["deepseek-r1-14b:q4_k_m"]
    (finding,) = plan(model, machine(4, host_ram=64 * GIB)).findings
    advised = int(finding.fix.text.split("--memory ")[1].split("g")[0])
    assert [plan(model, machine(ram)).kind for ram in (advised - 1, advised)] == ["does-not-fit", "cpu"]


@pytest.mark.parametrize(
    ("model", "target", "kind"),
    [
        ("deepseek-r1-32b:q4_k_m", machine(32, 24), "gpu"),
        ("deepseek-r1-70b:q4_k_m", machine(32, 24, 24), "split"),
        ("deepseek-r1-32b:q4_k_m", machine(32, 12), "layers-on-cpu"),
        ("qwen3-30b-a3b:q4_k_m", machine(32, 8), "experts-on-cpu"),
        ("deepseek-r1-671b:ud-iq1_s", machine(256, 8), "layers-on-cpu"),
        ("deepseek-r1-7b:q4_k_m", machine(16), "cpu"),
        ("deepseek-r1-671b:ud-q2_k_xl", machine(64, 24), "does-not-fit"),
    ],
)
def test_each_kind_of_plan(model, target, kind):
    assert plan(MODELS[model], target).kind == kind


def test_one_card_is_used_alone_where_it_is_enough_and_unequal_cards_share_by_size():
    assert plan(MODELS["qwen3-8b:q4_k_m"], machine(32, 4, 24)).tensor_split == (0, 37)
    small, large = plan(MODELS["qwen3-32b:q8_0"], machine(32, 16, 32)).tensor_split
    assert small + large == 65 and 1.7 < large / small < 2.6


def test_a_card_that_others_have_filled_is_a_refusal_and_never_a_silent_cpu():
    busy = replace(machine(64), gpus=(Device(arch="sm_89", vram=24 * GIB, vram_free=GIB // 2),))
    planned = plan(MODELS["qwen3-8b:q4_k_m"], busy)
    assert (planned.kind, planned.findings[0].id) == ("does-not-fit", "memory.vram")
    assert "other programs" in planned.findings[0].fix.text


def test_unified_memory_is_counted_once():
    def spark(ram):
        return replace(machine(ram), gpus=(Device(arch="sm_121", vram=ram * GIB, unified=True),))

    model = MODELS["deepseek-v4-flash:q2"]
    assert [plan(model, spark(ram)).kind for ram in (64, 120)] == ["does-not-fit", "gpu"]


def test_unknown_memory_rules_nothing_out_but_is_not_counted_on():
    described = Target(platform="linux-x86_64", gpus=(Device(arch="sm_89"),))
    planned = plan(MODELS["deepseek-r1-671b:q8_0"], described)
    assert planned.kind == "gpu" and "(if " in planned.summary
    assert recommend("deepseek", described).size < 6e9


def test_a_context_that_is_too_long_is_refused_with_one_that_fits():
    model, target = MODELS["qwen3-4b:q4_k_m"], machine(16)
    assert "context of 65,536" in plan(model, target, context=262144).findings[0].fix.text
    assert [plan(model, target, context=n).kind for n in (65536, 131072)] == ["cpu", "does-not-fit"]
    with pytest.raises(BadInput):
        plan(model, target, context=0)


def test_the_default_context_shrinks_before_layers_leave_the_gpu():
    model = MODELS["qwen3-8b:q4_k_m"]
    plans = [plan(model, machine(32, vram)) for vram in (10, 7.5, 6.7)]
    assert [(planned.kind, planned.context) for planned in plans] == [("gpu", 16384), ("gpu", 8192), ("gpu", 4096)]


@given(
    st.sampled_from(sorted(MODELS)),
    st.integers(1, 800),
    st.lists(st.integers(1, 96), max_size=4),
    st.none() | st.integers(1, 200_000),
)
def test_a_plan_that_fits_overfills_nothing(id, ram, vram, context):
    target, shape = machine(ram, *vram), MODELS[id].shape
    planned = plan(MODELS[id], target, context=context)
    assert (planned.kind == "does-not-fit") == any(finding.severity == "error" for finding in planned.findings)
    if planned.kind == "does-not-fit":
        return
    assert planned.ram <= usable_ram(target.ram) and planned.buffers > 0
    sizes = footprint.Footprint(shape, planned.settings)
    dense_moved = planned.settings.cpu_dense_layers or 0
    layer = planned.layers - planned.gpu_layers - dense_moved
    for gpu, count in zip(target.gpus, planned.tensor_split or (planned.layers - layer + 1,), strict=False):
        held = sum(
            block.weights
            - block.experts * (n < planned.cpu_expert_layers)
            + sizes.kv_cache(block)
            - block.dense * (n < dense_moved)
            for n, block in enumerate(shape.blocks)
            if layer <= n < layer + count
        )
        assert not count or held + footprint.GPU_RUNTIME < gpu.vram_free
        layer += count
    assert not vram or layer == planned.layers + 1


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (machine(512), "deepseek-r1-1.5b:q4_k_m"),
        (machine(16, 8), "deepseek-r1-8b:q4_k_m"),
        (machine(64, 24), "deepseek-r1-32b:q4_k_m"),
        (machine(64, 24, 24), "deepseek-v4-flash-0731:ud-iq2_xxs"),
        (machine(1), "deepseek-r1-1.5b:q4_k_m"),
    ],
)
def test_the_recommendation_runs_well_or_is_the_smallest(target, expected):
    listed = choices("deepseek", target)
    assert [choice.model.id for choice in listed if choice.recommended] == [expected]


def test_the_recommendation_minds_the_engine_and_the_disk(hub):
    target = machine(128, 80)
    older = recommend("deepseek", target, accept=lambda model: model.shape.architecture[:9] != "deepseek4")
    assert older.id == "deepseek-r1-70b:q4_k_m"
    full = Finding("memory.disk", "error", "No room.")
    small_disk = {"no_room": lambda model: full if model.size > 25 * 10**9 else None}
    assert recommend("deepseek", target, **small_disk).id == "deepseek-r1-32b:q4_k_m"
    assert choices("deepseek", target, **small_disk)[-1].plan.findings[-1] == full
    with pytest.raises(BadInput, match="mistral"):
        recommend("mistral", target)


def test_the_catalog_is_consistent_with_itself():
    assert len(MODELS) == sum(len(family.models) for family in FAMILIES.values())
    for model in MODELS.values():
        assert json.decode(json.encode(model), type=Model) == model
        assert model.shape.weights + model.shape.on_disk == pytest.approx(model.size, rel=0.01)
        assert all(0 <= block.experts < block.weights for block in model.shape.blocks)
        assert model.estimated != bool(model.files and all(file.sha256 for file in model.files))
