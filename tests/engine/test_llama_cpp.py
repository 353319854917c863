import subprocess
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from doctor.flow.memory import launch_of
from engine.adapters.base import Demand, Launch, Sizing
from engine.adapters.ds4 import Ds4
from engine.adapters.endpoint import Endpoint
from engine.adapters.llama_cpp import LlamaCpp
from engine.adapters.registry import ADAPTERS
from engine.models.gguf.local import local_model
from engine.models.memory.plan import plan
from engine.models.memory.settings import Settings
from engine.proving.precompile import worker_count
from feed.hardware.device import Device
from feed.hardware.target import Target
from tests.engine.models import sparse
from tests.support.models import FAMILIES

GIB = 1 << 30
LOADER = Path("/lib64/ld-linux-x86-64.so.2")
CASE_1B = Target(platform="linux-x86_64", gpus=(Device(arch="sm_120", vram=16 * GIB),), ram=112 * GIB)
MOE = next(model for model in FAMILIES["deepseek"].models if model.repo == "antirez/deepseek-v4-gguf")
LAUNCH = Launch(
    program=Path("llama-server"),
    usage="-ngl, --n-gpu-layers N\n-ot, --override-tensor\n",
    env={"LLAMA_ARG_HF_REPO": "some/model", "PATH": "/bin"},
    backend="cuda",
    gpu_count=1,
    model=Path("model.gguf"),
    model_name="model",
    plan=plan(MOE, CASE_1B),
    endpoint=Endpoint("127.0.0.1", 8080, "secret"),
    data=Path("data"),
)


def line(**changes):
    return " ".join(LlamaCpp().command(replace(LAUNCH, **changes)).arguments)


def test_case_1b_gets_its_flags_in_the_spelling_that_the_build_knows():
    layers = LAUNCH.plan.cpu_expert_layers
    assert (LAUNCH.plan.kind, layers > 0) == ("experts-on-cpu", True)
    assert f"-ngl 999 --n-cpu-moe {layers}" in line(usage="-ncmoe, --n-cpu-moe N")
    assert f"|{layers - 1})\\.ffn_.*_exps=CPU" in line()
    assert not {"--n-cpu-moe", "--device", "--fit", "--verbosity"} & set(line().split())


def test_several_gpus_are_named_and_given_their_shares():
    split = replace(LAUNCH.plan, settings=Settings(tensor_split=(30, 14), gpu_layers=20))
    assert "-ngl 20 --tensor-split 30,14 --device CUDA0,CUDA1" in line(plan=split, gpu_count=2, usage="--device")


def test_the_key_goes_in_the_environment_where_the_build_reads_it_there():
    assert "--api-key secret" in line()
    command = LlamaCpp().command(replace(LAUNCH, usage="(env: LLAMA_API_KEY)"))
    assert "secret" not in command.arguments and command.env["LLAMA_API_KEY"] == "secret"
    assert command.env.keys() - {"GLIBC_TUNABLES", "LLAMA_KV_ROWS_DISABLE"} == {"PATH", "LLAMA_API_KEY"}


def test_slots_gather_their_own_cells_only_in_a_long_cache_or_where_the_user_chose_them(tmp_path):
    def sharing(context, **changes):
        settings = Settings(context=context, slots=4, shared_context=True)
        return replace(LAUNCH, plan=replace(LAUNCH.plan, settings=settings), data=tmp_path, **changes)

    def gathers(launch):
        return "LLAMA_KV_ROWS_DISABLE" not in LlamaCpp().command(launch).env

    assert not gathers(sharing(16384)) and not gathers(sharing(4096, beside=(sharing(8192, model_name="other"),)))
    assert gathers(sharing(32768)) and gathers(sharing(4096, beside=(sharing(32768, model_name="other"),)))
    latent, usual = (local_model(write(tmp_path / write.__name__)) for write in (sparse.latent_30b, sparse.small))
    assert not gathers(launch_of(latent, sharing(65536))) and gathers(launch_of(usual, sharing(65536)))
    assert gathers(sharing(4096, flags=("-np", "4"))) and gathers(sharing(0)) and gathers(sharing(4096, backend="cpu"))


@pytest.mark.skipif(not LOADER.exists(), reason="needs glibc's loader")
@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ({}, ["hugetlb: 0x1 "]),
        ({"GLIBC_TUNABLES": "glibc.malloc.arena_max=2"}, ["hugetlb: 0x1 ", "arena_max: 0x2 "]),
        ({"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}, ["hugetlb: 0x0 "]),
    ],
)
def test_the_server_gets_huge_pages_and_the_users_own_tunables(theirs, expected):
    env = LlamaCpp().command(replace(LAUNCH, env=theirs)).env
    tunables = subprocess.run([LOADER, "--list-tunables"], env=env, capture_output=True, text=True, check=False).stdout
    if "hugetlb" not in tunables:
        pytest.skip("needs glibc 2.35")
    assert all(each in tunables for each in expected)


@pytest.mark.parametrize(
    ("log", "in_use"),
    [
        ("load_tensors: offloaded 31/31 layers to GPU\nload_tensors:   CUDA0 model buffer size = 136 MiB", True),
        ("llm_load_tensors: offloaded 7/7 layers to GPU\nllm_load_tensors: CUDA0 buffer size = 9 MiB", True),
        ("load_tensors: offloaded 0/31 layers to GPU", False),
        ("load_tensors: offloaded 31/31 layers to GPU\nload_tensors: CPU_Mapped model buffer size = 136 MiB", False),
        ("main: server is listening", False),
    ],
)
def test_the_log_tells_whether_the_gpu_is_in_use(log, in_use):
    assert LlamaCpp().gpu_use(LAUNCH, log).in_use is in_use


@pytest.mark.parametrize(
    ("cores", "ram_free", "vram_free", "workers"), [(64, 200, 80, 16), (4, 200, 80, 4), (16, 6, 80, 3), (16, 1, 0, 1)]
)
def test_precompiling_is_bounded_by_cores_and_memory(cores, ram_free, vram_free, workers):
    target = replace(CASE_1B, gpus=(Device(arch="sm_90", vram_free=vram_free * GIB),), ram_free=ram_free * GIB)
    assert worker_count(target, cores) == workers


COUNTS = st.none() | st.integers(0, 1 << 20)
SETTINGS = st.builds(
    Settings,
    **dict.fromkeys(("context", "gpu_layers", "cpu_expert_layers", "batch", "micro_batch", "slots", "threads"), COUNTS),
    **dict.fromkeys(("key_type", "value_type"), st.sampled_from([None, "f16", "q8_0"])),
    **dict.fromkeys(("projector", "draft_model"), st.sampled_from([None, "/a b/c.gguf", "7"])),
    tensor_split=st.none() | st.lists(st.sampled_from([0, 1, 0.25, 30]), min_size=1, max_size=4).map(tuple),
    **dict.fromkeys(("cpu_dense_layers", "expert_cache_mib", "checkpoints"), COUNTS),
    **dict.fromkeys(("shared_context", "cache_on_gpu"), st.none() | st.booleans()),
    **dict.fromkeys(("whole_windows", "gpu_sampling"), st.sampled_from([None, True])),
    flash_attention=st.sampled_from([None, "on", "off", "auto"]),
    load_mode=st.sampled_from([None, "none", "mmap"]),
    prompt_cache_mib=st.none() | st.integers(-1, 8192),
    extra=st.sampled_from([(), ("--temp", "0.2"), ("--metrics", "-t", "many")]),
)


@given(SETTINGS)
def test_settings_survive_flags_and_storage(settings):
    assert LlamaCpp().parse(LlamaCpp().render(settings)) == settings
    assert msgspec.json.decode(msgspec.json.encode(settings), type=Settings) == settings


@given(SETTINGS, SETTINGS)
def test_merging_settings_is_giving_their_flags_in_order(lower, upper):
    assert LlamaCpp().parse([*LlamaCpp().render(lower), *LlamaCpp().render(upper)]) == lower.merged(upper)


@given(st.builds(Settings, context=COUNTS, extra=st.sampled_from([(), ("--gpu-vram", "20"), ("--ctx", "long")])))
def test_ds4_s_settings_survive_flags_too(settings):
    assert Ds4().parse(Ds4().render(settings)) == settings


@pytest.mark.parametrize(
    ("flags", "meant"),
    [
        ("--ctx_size 131072 -ngl all", Settings(context=131072, gpu_layers=999)),
        ("-c 1024 --ctx-size 2048", Settings(context=2048)),
        ("-fa -ts 3/1 -cmoe", Settings(flash_attention="on", tensor_split=(3, 1), cpu_expert_layers=999)),
        ("--no-mmap -nkvo -cram -1", Settings(load_mode="none", cache_on_gpu=False, prompt_cache_mib=-1)),
        ("-ot exps=CPU", Settings(cpu_expert_layers=999)),
        (r"-ot blk\.[0-9]\.ffn_.*_exps.=CPU", Settings(cpu_expert_layers=10)),
        (r"-ot ffn_(up|down)_exps=CPU", Settings(extra=("-ot", "ffn_(up|down)_exps=CPU"))),
        ("-ot (=CPU -c many -b", Settings(extra=("-ot", "(=CPU", "-c", "many", "-b"))),
    ],
)
def test_flags_are_read_as_people_type_them(flags, meant):
    assert LlamaCpp().parse(flags.split()) == meant


GAP = " " * 20
CURRENT = f"""\
-fa,   --flash-attn [on|off|auto]{GAP}set Flash Attention use
-fit,  --fit [on|off]{GAP}whether to adjust unset arguments
-fitt, --fit-target MiB0,MiB1,...
{GAP}target margin per device for --fit
-lm,   --load-mode MODE{GAP}model loading mode
"""
OLDER = f"-fa,   --flash-attn{GAP}enable Flash Attention\n--no-mmap{GAP}do not memory-map model\n"
FORK = f"""\
         --fit-margin N{GAP}safety margin for --fit
         --fit{GAP}automatically determine which tensors to offload
  -fa,   --flash-attn (auto|on|off|0|1)
{GAP}set Flash Attention
"""


@pytest.mark.parametrize(
    ("usage", "flash_attention", "written"),
    [
        (CURRENT, "on", "--flash-attn on --load-mode none --fit off"),
        (OLDER, "on", "--flash-attn --no-mmap"),
        (OLDER, "off", "--no-mmap"),
        (FORK, "off", "--flash-attn off"),
        (f"--fit, --fit-it\n{GAP}fit the model\n", "on", ""),
    ],
)
def test_a_flag_s_syntax_comes_from_the_build_s_usage(usage, flash_attention, written):
    settings = Settings(flash_attention=flash_attention, load_mode="none", micro_batch=2048)
    assert line(usage=usage, plan=replace(LAUNCH.plan, settings=settings)).split()[6:-2] == written.split()
    assert LlamaCpp().sizes_itself(usage) is (usage == CURRENT)


def test_the_user_s_flags_come_last_as_typed_and_are_not_given_twice():
    flags = ("--ctx_size", "4096", "--temp", "0")
    words = line(plan=plan(MOE, CASE_1B, LlamaCpp().parse(flags)), flags=flags).split()
    assert (tuple(words[-4:]), "-c" in words, words.count("--temp")) == (flags, False, 1)


@pytest.mark.parametrize("flags", [("--fit", "on"), ("-ngl", "auto"), ("--fit-target", "256")])
def test_the_engine_s_own_fit_places_the_layers_where_the_user_asks_for_it(flags):
    words = line(usage=CURRENT + "--n-cpu-moe N", flags=flags)
    assert "--fit on" in words and "999" not in words and "--n-cpu-moe" not in words


MIB = 1 << 20


@pytest.mark.parametrize(
    ("log", "sizing"),
    [
        ("getting device memory data for initial parameters:", None),
        ("failed to fit params to free device memory", Sizing()),
        ("error loading model: unknown model architecture: 'gemma9'", Sizing(unknown_architecture="gemma9")),
        ("projected to use 300 MiB of host memory vs. 24000 MiB of total host memory", Sizing(ram=300 * MIB)),
        (
            "print: |   - Host               |                     6839 =  6646 +       0 +     192                |\n"
            "impl: projected to use 11277 MiB of device memory vs. 11761 MiB of free device memory",
            Sizing(vram=(11277 * MIB,), free=(11761 * MIB,), ram=6839 * MIB),
        ),
        (
            "impl:   - CUDA0 (A):  24000 total,   9000 used,  14000 free vs. target of   1024\n"
            "impl:   - CUDA1 (B):   8000 total,   9000 used,  -1500 free vs. target of   1024\n"
            "impl: projected to use 18000 MiB of device memory vs. 30500 MiB of free device memory",
            Sizing(vram=(9000 * MIB, 9000 * MIB), free=(23000 * MIB, 7500 * MIB)),
        ),
    ],
)
def test_the_server_s_own_sizing_is_read_from_its_log(log, sizing):
    assert LlamaCpp().read_sizing(log) == sizing


@pytest.mark.parametrize(
    ("demand", "ollama_version", "serving"),
    [
        (Demand(), "0.24.0", {"llama.cpp", "ollama", "ds4", "strata"}),
        (Demand(flags=("-ctk", "q8_0")), "0.33.0", {"llama.cpp", "ds4", "strata"}),
        (Demand(api_key=True), "0.33.0", {"llama.cpp", "strata"}),
        (Demand(model=replace(MOE, shards=3, repo="a/b")), "0.24.0", {"llama.cpp"}),
        (Demand(model=replace(MOE, shards=3, repo="a/b")), "v0.30.0", {"llama.cpp", "ollama"}),
        (Demand(model=replace(MOE, shape=replace(MOE.shape, embeds=True))), "0.33.0", {"llama.cpp", "ollama"}),
    ],
)
def test_each_engine_says_what_it_can_serve(demand, ollama_version, serving):
    assert {each.name for each in ADAPTERS if each.cannot_serve(demand, ollama_version) is None} == serving


@pytest.mark.parametrize(("more", "slots"), [("", 1), ("--cache-idle-slots", 4)])
def test_only_a_build_that_clears_idle_slots_gets_several(more, slots):
    build = LlamaCpp().build("", f"--parallel --kv-unified --cache-ram {more}")
    assert plan(FAMILIES["qwen"].models[0], CASE_1B, build=build).settings.slots == slots
