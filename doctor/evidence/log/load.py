"""What a log shows of a model's load: what was asked for, the GPU's memory, and where the layers went."""

import re
import sys
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from doctor.evidence.known import Fact, Layers, Run, Witness
from doctor.evidence.log import harmless, prose
from doctor.evidence.log.patterns import says
from doctor.evidence.log.program import number_in, shown_by
from doctor.evidence.log.scan import QUOTA, Hit, Log
from doctor.evidence.signs import Sighting

_SIZE = r"\d{1,9}(?:\.\d{1,9})? [KMG]?i?B"
_IDLE_CARD = 300  # MiB
_ONE_LIST = 24  # lines
_TWICE = 0.25  # of a model; less than this may really be held on both sides, as its embeddings are
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_DEVICE = rf"{harmless.GPU_DEVICE}|CPU\w*|\w+_Host|AMX|BLAS"

_OFFLOADED = r"offloaded (\d{1,4}|-\d{1,10})/(\d{1,4}) layers|offloading (\d{1,4}) of (\d{1,4}) layers"
_PLANNED = r"layers\.model=(\d{1,4}) layers\.offload=(\d{1,4})"
# Where a paste lacks those, other lines give the layers on the GPU and the model's number of them apart.
_ON_GPU = (
    r"offloading (\d{1,4}) (?:repeating )?layers to GPU|layers\.offload=(\d{1,4})"
    r"|Operation:(?:fit|alloc|commit)[^}\n]*GPULayers:(\d{0,4})\["
    r"|Num Offload Layers: (\d{1,4})|Auto Recommended (?:GPU )?Layers: (\d{1,4})"
    r"|loading up to (\d{1,4}) GPU layers|B \| (?:CUDA|ROCm|Vulkan|SYCL)[\w,]* \| (0) \|"
)
# Without a GPU, ollama's runner logs no count of offloaded layers.
_NONE_PLACED = r"Operation:commit[^}\n]*GPULayers:\[\]"
# The layers that a load request gives one GPU.
_RANGE = r"\bLayers:\d+\((\d{1,4})\.\.(\d{1,4})\)"
_OUTPUT_ON_GPU = r"offloading output layer to GPU"
_ALL_LAYERS = r"model layers\W=(\d{1,4})|layers\.model=(\d{1,4})|\bn_layer = (\d{1,4})|\.block_count u32 = (\d{1,4})"
# Each gives the whole, then the GPU's part.
_PART = (
    rf"memory\.required\.full=\W({_SIZE})\W memory\.required\.partial=\W({_SIZE})"
    rf"|\brequired=\W({_SIZE})\W used=\W({_SIZE})|runner\.size=\W({_SIZE})\W runner\.vram=\W({_SIZE})"
)
# llama.cpp's table of memory, in MiB. While it only tries settings, the last column is negative or has overflowed.
_BREAKDOWN = (
    rf"\| - ({harmless.GPU_DEVICE}) \(.*\+ \( \d+ = (\d{{1,7}}) \+ \d+ \+ \d+\) \+ \d{{1,6}} \|"
    r"|\| - (Host|CPU_REPACK) \| \d+ = (\d{1,7}) \+"
)
_WEIGHTS = (
    rf"tensors: ({_DEVICE}) (?:model )?buffer size = ({_SIZE})|model weights\W (?:device|buffer)=(\w+) size=\W({_SIZE})"
)
_CACHE = rf"\b({_DEVICE}) KV buffer size = ({_SIZE})|kv cache\W device=(\w+) size=\W({_SIZE})"
_COMPUTE = rf"\b({harmless.GPU_DEVICE}) compute buffer size = ({_SIZE})"
_PLANNED_CACHE = rf"memory\.required\.kv=\W({_SIZE})|KV self size = ({_SIZE})"
_MODEL_SIZE = rf"memory\.weights\.total=\W({_SIZE})|(?:print_info|print_meta): (?:file|model) size = ({_SIZE})"
_CONTEXT = r"\bn_ctx\W{1,20}(\d+)|KvSize:(\d+)|--ctx-size (\d+)|\bnum_ctx\W{1,4}(\d+)|contextsize[=\x20](\d+)"
_CONTEXT_SET = r"OLLAMA_CONTEXT_LENGTH[=:](\d{3,7})|default_num_ctx=(\d{3,7})|and context length '(\d{3,7})'"
_SLOTS = r"\bn_seq_max = (\d+)|\bParallel:(\d+)|--parallel (\d+)"
# A row of `ollama ps`, and its API's answer.
_PS = r"\b(\d\d?)%/\d\d?% CPU/GPU(?:\x20+(\d{3,7})\b)?|\b100% ([CG])PU(?:\x20\x20+(\d{3,7})\b|\x20\x20|<EOL>)"
_PS_JSON = r"\x22size\x22: (\d{6,13}),(?:.*\n){0,16}?.*?\x22size_vram\x22: (\d{1,13})"

_ASKED = r"(?:\x20-ngl|--n.gpu.layers|--gpu-?layers|\b(?:n_)?gpu_?layers)\x22?[\x20=:]+(-?\d{1,9})\b"
_ALL_IN_A_BENCHMARK = r"B \| (?:CUDA|ROCm|Vulkan|SYCL|Metal|MTL|OpenCL)[\w,]* \| (999?) \|"
_UNSET_IN_A_BENCHMARK = r"flash_attn = -?\d,.* n_gpu_layers = -1,"
_ASKED_OF_OLLAMA = r"\brequested=(-?\d{1,4})\b|\bnum_gpu\x22?[\x20=:]+(\d{1,4})\b"
_CPU_CHOSEN = r"(?:--device|\x20-dev)\x20none\b|usecpu=True|--usecpu|Num Offload Layers: 0\b"
_AUTOMATIC = r"Auto Recommended (?:GPU )?Layers"
_EXPERTS = (
    r"--cpu-moe|\x20-cmoe\b|(?:--n-cpu-(?:moe|ffn)|\x20-nc(?:moe|ffn)|--moecpu)[\x20=]+[1-9]"
    r"|(?:\x20-ot|--override-?tensors?)\x20\S*=CPU|Num CPU Expert Layers: [1-9]"
)

# Each gives one GPU's name, its whole memory, then what is free of it. One log may call a GPU by several names.
_MEMORIES = (
    rf"inference compute.*\bid=(\S+).*total=\W({_SIZE})\W available=\W({_SIZE})",
    rf"\b({harmless.GPU_DEVICE}) :.*\(({_SIZE}), ({_SIZE}) free\)",
)
# The same in decimal units. It asks the system, where Windows tells CUDA of no other program's memory.
_LM_STUDIO_MEMORY = r"\bGPU (\d+): .*\(Used: [^,]*, Total: (\d{1,4}\.\d\d) GB, Free: (\d{1,4}\.\d\d) GB\)"
_WHOLE = rf"Device (\d+):.*VRAM: ({_SIZE})|/ ({_SIZE}) \|\x20+\d+%"
_FREES = (
    rf"using device ({harmless.GPU_DEVICE}).* - ({_SIZE}) free",
    rf"msg=\Wgpu memory\W id=(\S+).*free=\W({_SIZE})",
)
_PLANNED_FREE = r"memory\.available=\W\[?([\d.\x20GMiB]+)"
_TORCH_MEMORY = (
    rf"total capac\w+ of ({_SIZE}) of which ({_SIZE}|\d+ bytes) is free.*memory ({_SIZE}) is allocated by PyTorch"
)
_TORCH_REFUSED = rf"Tried to allocate ({_SIZE})"
_TORCH_WHOLE = rf"({_SIZE}) total capacity|total capac\w+ of ({_SIZE})"
_SMI_PROCESS = rf"\|\x20+\d+\x20+(?:N/A\x20+N/A\x20+)?\d+\x20+[CG+]+\x20+(\S.*?)\x20+({_SIZE}) \|"
_ENGINE_PROCESS = r"llama|kobold|studio|/main$|/server$|runner"
_SMI_USED = r"\b(\d{1,6})MiB / \d+MiB"
_NAMED_MEMORY = r"(?:\b[RG]TX|\bRX|\bGPU:|\b[2-5]0[5-9]0(?:\x20?Ti)?)\x20?[\w\x20]{0,24}?[\x20(](\d\d?)\x20?GB\b"
_OF_RAM = r"^\W*(?:of\x20)?(?:DDR|RAM|system)"
_PARAMETERS = r"[a-z\d][-:_\x20](\d{1,3})B(?:[-_.:]|<EOL>)"
_BEGUN = r"llama_model_loader: (?:loaded|- )|llama_model_load_internal:|llm_load_print_meta: format|print_info: file"
_CPU_GRAPH = r"graph splits(?: \(measure\):| =) 1<EOL>"
_ASSIGNED = r"layer (\d+) assigned to device (\w+)"
_LISTING = r"<BOL>Available devices:"
_LISTED = rf"<BOL>(?:{harmless.GPU_DEVICE}): .*MiB"
# Among the lines that say that there is no GPU.
_OF_THE_INSTALLER = r"CPU-only mode"
_OF_THE_PLAN = r"offload"

_PATTERNS = (
    *(_OFFLOADED, _PLANNED, _WEIGHTS, _CACHE, _PLANNED_CACHE, _MODEL_SIZE, _CONTEXT, _SLOTS, _PS, _PS_JSON, _ASKED),
    *(_ASKED_OF_OLLAMA, _CPU_CHOSEN, _AUTOMATIC, _EXPERTS, *_MEMORIES, _WHOLE, *_FREES, _PLANNED_FREE, _TORCH_MEMORY),
    *(_SMI_PROCESS, _SMI_USED, _ASSIGNED, _LISTING, _LISTED, _CPU_GRAPH, _ON_GPU, _ALL_LAYERS, _PART, _BREAKDOWN),
    *(_CONTEXT_SET, _OUTPUT_ON_GPU, _BEGUN, _COMPUTE, _NONE_PLACED, _TORCH_REFUSED, _TORCH_WHOLE, _LM_STUDIO_MEMORY),
    *(_NAMED_MEMORY, _PARAMETERS, _ALL_IN_A_BENCHMARK, _RANGE),
)
QUOTAS = dict.fromkeys(_PATTERNS, QUOTA)


def with_load(run: Run, log: Log, signs: Sequence[Sighting]) -> Run:
    """Add the load that the log is about: of several, the last that left something on the CPU."""
    # What ollama planned does not happen without a back end.
    anchors = log[_OFFLOADED] or ([] if run.lacks_backend else log[_PLANNED])
    if anchors and (unplaced := log.last(_NONE_PLACED)) and unplaced.line > anchors[-1].line:
        served = log.between(harmless.SERVING, anchors[-1].line + 1, unplaced.line)
        start = served[-1].line if served else max(unplaced.line - _ONE_LIST, anchors[-1].line + 1)
        return with_load(run, log.part(start, None), signs)
    anchor = next((hit for hit in reversed(anchors) if _layers(hit).on_gpu < _layers(hit).total), None)
    anchor = anchor or (anchors[-1] if anchors else None)
    load = _Load(log, anchor, anchors)
    not_found = [each for each in signs if each.sign.topic in ("gpu-not-found", "no-gpu-seen")]
    wanted = [each.sources[0] for each in signs if each.sign.topic in ("gpu-not-found", "no-gpu-code")]
    empty_list = [hit.source for hit in log[_LISTING] if not log.between(_LISTED, hit.line, hit.line + 3)]
    contexts = load.before(_CONTEXT) or load.before(_CONTEXT_SET)
    unseen = [each.sources[0] for each in not_found] + empty_list
    run = replace(
        run,
        gpu_wanted=next((Fact(True, source) for source in wanted + empty_list), None),
        gpus_seen=Fact(0, unseen[0]) if unseen else None,
        gpus_seen_by=_witness(not_found),
        loading=shown_by(log.last(_BEGUN)),
        layers_asked=_asked(run, load),
        experts_on_cpu=next((Fact(True, hit.source) for hit in prose.stated(log[_EXPERTS])), None),
        layers=Fact(_layers(anchor), anchor.source) if anchor else _pieced_layers(log, no_backend=run.lacks_backend),
        model_bytes=_total(load.before(_MODEL_SIZE)[-1:]),
        parameters=_only(log[_PARAMETERS], 10**9),
        vram_named=_only([hit for hit in log[_NAMED_MEMORY] if not says(_OF_RAM, hit.after)], 1 << 30),
        kv_bytes=_total(load.after(_CACHE)) or _total(load.before(_PLANNED_CACHE)[-1:]),
        context=number_in(next(iter(load.after(_CONTEXT, "n_ctx") or contexts[-1:]), None)),
        slots=number_in(next(iter(load.after(_SLOTS)), None)),
    )
    return _with_memory(_with_share(_with_weights(run, load), load), load, signs)


class _Load:
    """The lines of one load, around the one that counts its layers."""

    def __init__(self, log: Log, anchor: Hit | None, anchors: Sequence[Hit]) -> None:
        self.log = log
        self._line = anchor.line if anchor else 0
        self._start = max((hit.line for hit in anchors if hit.line < self._line), default=0)
        self._end = min((hit.line for hit in anchors if hit.line > self._line), default=None)

    def before(self, pattern: str) -> list[Hit]:
        """For what is logged before the layers are placed, or else anywhere later."""
        return self.log.between(pattern, 0, self._line) or self.log[pattern]

    def listing(self, patterns: Sequence[str]) -> list[Hit]:
        """The latest list of the GPUs, one line for each, in whichever of these forms lists the most."""
        lists = []
        for hits in filter(None, map(self.before, patterns)):
            latest = {hit.value: hit for hit in hits if hits[-1].line - hit.line < _ONE_LIST}
            lists.append(list(latest.values()))
        return max(lists, key=lambda hits: (len(hits), hits[-1].line), default=[])

    def later(self, pattern: str) -> list[Hit]:
        return self.log.between(pattern, self._line, (self._end or sys.maxsize) - 1)

    def after(self, pattern: str, words: str = "") -> list[Hit]:
        """For what is logged once they are, or else just before."""
        hits = [hit for hit in self.log[pattern] if words in hit.words]
        later = [hit for hit in self.later(pattern) if words in hit.words]
        return later or [hit for hit in hits if self._start < hit.line < self._line]


def _witness(not_found: Sequence[Sighting]) -> Witness | None:
    remarks = [line for each in not_found if each.sign.topic == "no-gpu-seen" for line in each.sources]
    if remarks and all(says(_OF_THE_INSTALLER, line.text) for line in remarks):
        return "installer"
    return "plan" if not_found and says(_OF_THE_PLAN, not_found[0].sources[0].text) else None


def _layers(hit: Hit) -> Layers:
    numbers = [max(int(group), 0) for group in _captured(hit)]
    return Layers(*reversed(numbers)) if "=" in hit.words else Layers(*numbers)


def _pieced_layers(log: Log, *, no_backend: bool) -> Fact[Layers] | None:
    """A model's last count of layers may be its projector's, so the largest is taken."""
    placed, total = log.last(_ON_GPU), max((hit.number or 0 for hit in log[_ALL_LAYERS]), default=0)
    if no_backend or not (placed and total):
        return None
    on_gpu = (placed.number or 0) + bool(log.between(_OUTPUT_ON_GPU, placed.line - 1, placed.line + 1))
    return Fact(Layers(min(on_gpu, total), total), placed.source)


def _bytes(words: str) -> int:
    """The sum of the sizes in these words. Engines write MB for MiB."""
    sizes = re.findall(r"(\d{1,9}(?:\.\d{1,9})?)[\s>]*([KMG]?)i?B", words, re.I)
    return sum(int(float(number) * _UNITS[unit.upper()]) for number, unit in sizes)


def _captured(hit: Hit) -> list[str]:
    return [group for group in hit.groups if group]


def _total(hits: Iterable[Hit], column: int = -1) -> Fact[int] | None:
    """The sum over devices. Where a pattern captures a device's name before its size, the last line of each counts."""
    latest = {_captured(hit)[0] if len(_captured(hit)) > 1 else str(hit.line): hit for hit in hits}
    if not latest:
        return None
    return Fact(sum(_bytes(_captured(hit)[column]) for hit in latest.values()), next(iter(latest.values())).source)


def _only(hits: Sequence[Hit], unit: int) -> Fact[int] | None:
    """Where a report names several sizes, none counts."""
    return Fact(int(hits[0].value) * unit, hits[0].source) if len({hit.value for hit in hits}) == 1 else None


def _asked(run: Run, load: _Load) -> Fact[int] | None:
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


def _is_on_gpu(buffer: Hit) -> bool:
    return says(rf"^(?:{harmless.GPU_DEVICE})$", buffer.value) and "_Host" not in buffer.value


def _with_weights(run: Run, load: _Load) -> Run:
    weights = load.after(_WEIGHTS)
    on_gpu = [hit for hit in weights if _is_on_gpu(hit)]
    cpu_bytes = _total(hit for hit in weights if hit not in on_gpu)
    gpu_bytes = _total(on_gpu)
    # Layers count as offloaded even where the back end failed. But a paste may also end before the GPU's line.
    claimed = bool(run.layers and run.layers.value.on_gpu)
    belied = run.gpus_seen or load.after(_CACHE) or load.log[harmless.FINISHED]
    if cpu_bytes and not (gpu_bytes or load.after(harmless.GPU_BUFFER)) and (belied or not claimed):
        gpu_bytes = Fact(0, cpu_bytes.source)
    elif claimed and run.gpus_seen and not load.log[harmless.GPU_BUFFER] and not load.log[_PLANNED]:
        gpu_bytes = Fact(0, run.gpus_seen.source)
    elif load.log[_CPU_GRAPH] and not load.log[harmless.GPU_BUFFER]:
        # A graph in one piece runs on one device.
        gpu_bytes = Fact(0, load.log[_CPU_GRAPH][0].source)
    elif not weights:
        gpu_bytes, cpu_bytes = _breakdown(load.log)
    elif cpu_bytes and gpu_bytes and run.model_bytes and run.layers:
        # A mapped file counts as the CPU's from its first tensor there to its last.
        rest = max(run.model_bytes.value - gpu_bytes.value, 0)
        if cpu_bytes.value - rest > _TWICE * run.model_bytes.value:
            cpu_bytes = replace(cpu_bytes, value=rest)
    parts = (gpu_bytes, _total(filter(_is_on_gpu, load.later(_CACHE))), _total(load.later(_COMPUTE)))
    taken = Fact(sum(part.value for part in parts if part), gpu_bytes.source) if gpu_bytes else None
    return replace(run, gpu_bytes=gpu_bytes, cpu_bytes=cpu_bytes, vram_taken=taken)


def _breakdown(log: Log) -> tuple[Fact[int] | None, Fact[int] | None]:
    """The weights on the GPUs and in RAM."""
    rows = {hit.value: hit for hit in log[_BREAKDOWN]}.values()
    sizes = {hit: int(_captured(hit)[1]) << 20 for hit in rows}
    gpus = [hit for hit in rows if hit.groups[0]]
    if not gpus:
        return None, None
    on_gpu = sum(sizes[hit] for hit in gpus)
    return Fact(on_gpu, gpus[0].source), Fact(sum(sizes.values()) - on_gpu, list(rows)[-1].source)


def _with_share(run: Run, load: _Load) -> Run:
    """`ollama ps` tells the planner's view, so the runner's own lines come first."""
    log = load.log
    shares = []
    for hit in log[_PS] if run.app == "ollama" else ():
        split, context, side, other_context = hit.groups
        share = int(split) / 100 if split else float(side.upper() == "C")
        shares.append((share, context or other_context, hit.source))
    for hit in log[_PS_JSON]:
        shares.append((max(1 - int(hit.groups[1]) / max(int(hit.groups[0]), 1), 0.0), "", hit.source))
    if log[_ASSIGNED] and not run.layers:
        # These lines are all of one width, so they are also read as one that a terminal broke.
        on_cpu = [hit for hit in log[_ASSIGNED] if hit.groups[1].startswith("CPU")]
        shares += [(len(on_cpu) / len(log[_ASSIGNED]), "", hit.source) for hit in on_cpu[:1]]
    if not run.layers:
        shares += [(1.0, "", hit.source) for hit in log[_ON_GPU][-1:] if not hit.number]
        shares += [(left.value, "", left.source)] if (left := _left_out(log)) and not run.lacks_backend else []
        # Each layer's cache lies where the layer does.
        in_ram = _total(hit for hit in load.after(_CACHE) if not _is_on_gpu(hit))
        if in_ram and run.kv_bytes and run.kv_bytes.value > in_ram.value:
            shares += [(in_ram.value / run.kv_bytes.value, "", in_ram.source)]
        for hit in log[_PART][-1:]:
            whole, part = map(_bytes, _captured(hit))
            shares += [(max(1 - part / max(whole, 1), 0.0), "", hit.source)]
    if not shares:
        return run
    share, context, source = max(shares, key=lambda row: row[0])
    if not share and (run.layers or run.lacks_backend or run.backends_failed):
        return run
    if not share and log[_SMI_USED] and all(int(hit.value) < _IDLE_CARD for hit in log[_SMI_USED]):
        # The planner meant the model for a GPU that holds nothing.
        run = replace(run, gpu_bytes=Fact(0, log[_SMI_USED][0].source))
    run = replace(run, cpu_share=Fact(share, source), assigned=says(_ASSIGNED, source.text))
    return replace(run, context=Fact(int(context), source)) if context else run


def _left_out(log: Log) -> Fact[float] | None:
    """ollama fills the GPUs from the last layer down, so the layers before their first are on the CPU."""
    request = log.last(_ON_GPU)
    ranges = log.between(_RANGE, request.line, request.line + _ONE_LIST) if request else []
    layers = {layer for hit in ranges for layer in range(int(hit.groups[0]), int(hit.groups[1]) + 1)}
    # A line that was cut off lacks some of its GPUs.
    if not (request and layers) or len(layers) != request.number or not min(layers):
        return None
    return Fact(min(layers) / (max(layers) + 1), request.source)


def _with_memory(run: Run, load: _Load, signs: Sequence[Sighting]) -> Run:
    log = load.log
    run = replace(run, refused=_total(log[_TORCH_REFUSED][-1:]))
    if hit := log.last(_TORCH_MEMORY):
        whole, free, own = map(_bytes, hit.groups)
        return replace(run, vram=Fact(whole, hit.source), vram_free=Fact(free + own, hit.source))
    if log[_TORCH_WHOLE]:
        return replace(run, vram=_total(log[_TORCH_WHOLE][-1:]))
    vram, vram_free = _whole_and_free(load)
    others = [
        hit for hit in log[_SMI_PROCESS] if not says(_ENGINE_PROCESS, hit.value) and _bytes(hit.groups[1]) > 1 << 30
    ]
    # The process that holds it may be the program itself, unless nothing shows that one ran.
    perhaps_own = run.app in ("pytorch", "vllm", "llama-cpp-python") or (run.app is None and signs)
    if perhaps_own or not others or not vram:
        return replace(run, vram=vram, vram_free=vram_free)
    held = {hit.value[:80]: hit for hit in others}
    left = Fact(max(vram.value - sum(_bytes(hit.groups[1]) for hit in held.values()), 0), vram.source)
    holders = tuple(Fact(name, hit.source) for name, hit in held.items())
    return replace(run, vram=vram, vram_free=vram_free or left, holders=holders[:3])


def _whole_and_free(load: _Load) -> tuple[Fact[int] | None, Fact[int] | None]:
    if cards := load.listing([_LM_STUDIO_MEMORY]):
        whole, free = (int(sum(float(hit.groups[column]) for hit in cards) * 1e9) for column in (1, 2))
        return Fact(whole, cards[0].source), Fact(free, cards[0].source)
    both, free_lines = load.listing(_MEMORIES), load.listing(_FREES)
    wholes = both or _first_table(load.log[_WHOLE])
    vram = _total(both, 1) or _total(wholes)
    planned = load.before(_PLANNED_FREE)[-1:]
    if planned and not free_lines:
        return vram, _total(planned) if len(wholes) <= planned[0].value.count("B") else _total(both)
    # A paste may show the memory of some GPUs, and what is free on others.
    used = {hit.value for hit in load.after(_WEIGHTS) if _is_on_gpu(hit)}
    if free_lines and len(used) > len(free_lines):
        return vram, None
    return vram, _total(free_lines if len(free_lines) >= len(wholes) else both)


def _first_table(rows: Sequence[Hit]) -> list[Hit]:
    """nvidia-smi may be pasted more than once."""
    table = list(rows[:1])
    for row in rows[1:]:
        if row.line - table[-1].line <= 4:
            table.append(row)
    return table
