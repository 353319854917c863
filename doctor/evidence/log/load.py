"""What a log shows of a model's load: the model, what was asked for, and whether a GPU was found."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.evidence.known import Fact, Run, Witness
from doctor.evidence.log import layers, prose, vram
from doctor.evidence.log.harmless import GPU_LISTED
from doctor.evidence.log.load_lines import SIZE, Load, total_size
from doctor.evidence.log.patterns import says
from doctor.evidence.log.program import number_in, shown_by
from doctor.evidence.log.scan import QUOTA, Hit, Log
from doctor.evidence.signs import Sighting

_BEGUN = r"llama_model_loader: (?:loaded|- )|llama_model_load_internal:|llm_load_print_meta: format|print_info: file"
_FAILED_PATH = r"failed to load model(?:\x20from(?:\x20file:)?\x20['\x22]?|,?\x20['\x22])(\S.*)"
_MODEL_SIZE = rf"memory\.weights\.total=\W({SIZE})|(?:print_info|print_meta): (?:file|model) size = ({SIZE})"
_PARAMETERS = r"[a-z\d][-:_\x20](\d{1,3})B(?:[-_.:]|\x20(?:-|\x20|model\b)|<EOL>)"
_CONTEXT = r"\bn_ctx\W{1,20}(\d+)|KvSize:(\d+)|--ctx-size (\d+)|\bnum_ctx\W{1,4}(\d+)|contextsize[=\x20](\d+)"
_CONTEXT_SET = r"OLLAMA_CONTEXT_LENGTH[=:](\d{3,7})|default_num_ctx=(\d{3,7})|and context length '(\d{3,7})'"
_SLOTS = r"\bn_seq_max = (\d+)|\bParallel:(\d+)|--parallel (\d+)"

_ASKED = (
    r"(?:\x20-ngl|--n.gpu.layers|--gpu-?layers|\b(?:n_)?gpu_?layers)\x22?[\x20=:]+(-?\d{1,9})\b"
    r"|\.gguf\x20.*\bNGPULayers:(\d{1,9})\b"  # LocalAI lists it for other kinds of model too
)
_ALL_IN_A_BENCHMARK = r"B \| (?:CUDA|ROCm|Vulkan|SYCL|Metal|MTL|OpenCL)[\w,]* \| (999?) \|"
_UNSET_IN_A_BENCHMARK = r"flash_attn = -?\d,.* n_gpu_layers = -1,"
_ASKED_OF_OLLAMA = r"\brequested=(-?\d{1,4})\b|\bnum_gpu\x22?[\x20=:]+(\d{1,4})\b"
_CPU_CHOSEN = r"(?:--device|\x20-dev)\x20none\b|usecpu=True|--usecpu|Num Offload Layers: 0\b"
_AUTOMATIC = r"Auto Recommended (?:GPU )?Layers"
_EXPERTS = (
    r"--cpu-moe|\x20-cmoe\b|(?:--n-cpu-(?:moe|ffn)|\x20-nc(?:moe|ffn)|--moecpu)[\x20=]+[1-9]"
    r"|(?:\x20-ot|--override-?tensors?)\x20\S*=CPU|Num CPU Expert Layers: [1-9]"
)

_NAMED_MEMORY = (
    r"(?:\b[RG]TX|\bRX|\bGPU:|\b[2-5]0[5-9]0(?:\x20?Ti)?)\x20?[\w\x20]{0,24}?[\x20(](\d\d?)\x20?GB\b"
    # After a comma, a larger size is more often the machine's RAM.
    r"|\b(?:[RG]TX|RX)\x20?\d{3,4}(?:\x20?(?:Ti|Super|XTX?))*,\x20(1?\d|2[0-4])\x20?GB\b"
)
_OF_RAM = r"^\W*(?:of\x20)?(?:DDR|RAM|system)"
_LISTING = r"<BOL>Available devices:"
# Among the lines that say that there is no GPU.
_OF_THE_INSTALLER = r"CPU-only mode"
_FIRST_WITNESS: dict[Witness, str] = {"flags": r"no usable GPU", "plan": r"offload"}
# ollama searches once with each library, and again for each load.
_ONE_SEARCH = r"failure during .*GPU discovery"

_PATTERNS = (
    *(_BEGUN, _MODEL_SIZE, _PARAMETERS, _CONTEXT, _CONTEXT_SET, _SLOTS, _ASKED, _ALL_IN_A_BENCHMARK),
    *(_ASKED_OF_OLLAMA, _CPU_CHOSEN, _AUTOMATIC, _EXPERTS, _NAMED_MEMORY, _LISTING, GPU_LISTED, _FAILED_PATH),
)
QUOTAS = dict.fromkeys(_PATTERNS, QUOTA) | layers.QUOTAS | vram.QUOTAS


def with_load(run: Run, log: Log, signs: Sequence[Sighting]) -> Run:
    """Add the load that the log is about."""
    load = layers.load_in(log, no_backend=run.lacks_backend)
    log = load.log
    not_found = [each for each in signs if each.sign.topic in ("gpu-not-found", "no-gpu-seen")]
    if run.at_a_gpus_pace:
        not_found = [each for each in not_found if not all(says(_ONE_SEARCH, line.text) for line in each.sources)]
    wanted = [each.sources[0] for each in signs if each.sign.topic in ("gpu-not-found", "no-gpu-code")]
    empty_list = [hit.source for hit in log[_LISTING] if not log.between(GPU_LISTED, hit.line, hit.line + 3)]
    contexts = load.before(_CONTEXT) or load.before(_CONTEXT_SET)
    unseen = [each.sources[0] for each in not_found] + empty_list
    run = replace(
        run,
        gpu_wanted=next((Fact(True, source) for source in wanted + empty_list), None),
        gpus_seen=Fact(0, unseen[0]) if unseen else None,
        gpus_seen_by=_witness(not_found),
        loading=shown_by(log.last(_BEGUN)),
        failed_paths=tuple(Fact(hit.value.rstrip("'\" "), hit.source) for hit in log[_FAILED_PATH]),
        layers_asked=_asked(run, load),
        experts_on_cpu=next((Fact(True, hit.source) for hit in prose.stated(log[_EXPERTS])), None),
        model_bytes=total_size(load.before(_MODEL_SIZE)[-1:]),
        parameters=_only(log[_PARAMETERS], 10**9),
        vram_named=_only([hit for hit in log[_NAMED_MEMORY] if not says(_OF_RAM, hit.after)], 1 << 30),
        context=number_in(next(iter(load.after(_CONTEXT, "n_ctx") or contexts[-1:]), None)),
        slots=number_in(next(iter(load.after(_SLOTS)), None)),
    )
    return vram.with_vram(layers.with_layers(run, load), load, signs)


def _witness(not_found: Sequence[Sighting]) -> Witness | None:
    if not_found and all(says(_OF_THE_INSTALLER, line.text) for each in not_found for line in each.sources):
        return "installer"
    first = not_found[0].sources[0].text if not_found else ""
    return next((name for name, pattern in _FIRST_WITNESS.items() if says(pattern, first)), None)


def _only(hits: Sequence[Hit], unit: int) -> Fact[int] | None:
    """Where a report names several sizes, none counts."""
    return Fact(int(hits[0].value) * unit, hits[0].source) if len({hit.value for hit in hits}) == 1 else None


def _asked(run: Run, load: Load) -> Fact[int] | None:
    if chosen := prose.stated(load.log[_CPU_CHOSEN]):
        return Fact(0, chosen[0].source)
    if load.log[_AUTOMATIC]:
        return None
    # The flags that ollama gives its runner are its planner's, and koboldcpp lists its default of 0 like a choice.
    hits = (
        prose.stated(load.before(_ASKED_OF_OLLAMA if run.app == "ollama" else _ASKED)) or load.log[_ALL_IN_A_BENCHMARK]
    )
    hits = [hit for hit in hits if hit.words != "gpulayers=0" and not says(_UNSET_IN_A_BENCHMARK, hit.text)]
    if not hits or hits[-1].words == "requested=-1":
        return None
    return Fact(int(hits[-1].value), hits[-1].source)
