"""What a log shows of the GPUs' memory: how much there is, what is free, and who holds the rest."""

from collections.abc import Sequence

from msgspec.structs import replace

from doctor.evidence.known import Fact, Run
from doctor.evidence.log import harmless
from doctor.evidence.log.layers import WEIGHTS, is_on_gpu
from doctor.evidence.log.load_lines import SIZE, Load, bytes_in, total_size
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import QUOTA, Hit
from doctor.evidence.signs import Sighting

# Each gives one GPU's name, its whole memory, then what is free of it. One log may call a GPU by several names.
_MEMORIES = (
    rf"inference compute.*\bid=(\S+).*total=\W({SIZE})\W available=\W({SIZE})",
    rf"\b({harmless.GPU_DEVICE}) :.*\(({SIZE}), ({SIZE}) free\)",
)
# The same in decimal units. It asks the system, where Windows tells CUDA of no other program's memory.
_LM_STUDIO_MEMORY = r"\bGPU (\d+): .*\(Used: [^,]*, Total: (\d{1,4}\.\d\d) GB, Free: (\d{1,4}\.\d\d) GB\)"
_WHOLE = rf"Device (\d+):.*VRAM: ({SIZE})|/ ({SIZE}) \|\x20+\d+%"
_FREES = (
    rf"using device ({harmless.GPU_DEVICE}).* - ({SIZE}) free",
    rf"msg=\Wgpu memory\W id=(\S+).*free=\W({SIZE})",
)
_PLANNED_FREE = r"memory\.available=\W\[?([\d.\x20GMiB]+)"
_TORCH_MEMORY = (
    rf"total capac\w+ of ({SIZE}) of which ({SIZE}|\d+ bytes) is free.*memory ({SIZE}) is allocated by PyTorch"
)
_TORCH_REFUSED = rf"Tried to allocate ({SIZE})"
_TORCH_WHOLE = rf"({SIZE}) total capacity|total capac\w+ of ({SIZE})"
_SMI_PROCESS = rf"\|\x20+\d+\x20+(?:N/A\x20+N/A\x20+)?\d+\x20+[CG+]+\x20+(\S.*?)\x20+({SIZE}) \|"
_ENGINE_PROCESS = r"llama|kobold|studio|/main$|/server$|runner"

_PATTERNS = (
    *(*_MEMORIES, _LM_STUDIO_MEMORY, _WHOLE, *_FREES, _PLANNED_FREE, _SMI_PROCESS),
    *(_TORCH_MEMORY, _TORCH_REFUSED, _TORCH_WHOLE),
)
QUOTAS = dict.fromkeys(_PATTERNS, QUOTA)


def with_vram(run: Run, load: Load, signs: Sequence[Sighting]) -> Run:
    log = load.log
    run = replace(run, refused=total_size(log[_TORCH_REFUSED][-1:]))
    if hit := log.last(_TORCH_MEMORY):
        whole, free, own = map(bytes_in, hit.groups)
        return replace(run, vram=Fact(whole, hit.source), vram_free=Fact(free + own, hit.source))
    if log[_TORCH_WHOLE]:
        return replace(run, vram=total_size(log[_TORCH_WHOLE][-1:]))
    vram, vram_free = _whole_and_free(load)
    others = [
        hit for hit in log[_SMI_PROCESS] if not says(_ENGINE_PROCESS, hit.value) and bytes_in(hit.groups[1]) > 1 << 30
    ]
    # The process that holds it may be the program itself, unless nothing shows that one ran.
    perhaps_own = run.app in ("pytorch", "vllm", "llama-cpp-python") or (run.app is None and signs)
    if perhaps_own or not others or not vram:
        return replace(run, vram=vram, vram_free=vram_free)
    held = {hit.value[:80]: hit for hit in others}
    left = Fact(max(vram.value - sum(bytes_in(hit.groups[1]) for hit in held.values()), 0), vram.source)
    holders = tuple(Fact(name, hit.source) for name, hit in held.items())
    return replace(run, vram=vram, vram_free=vram_free or left, holders=holders[:3])


def _whole_and_free(load: Load) -> tuple[Fact[int] | None, Fact[int] | None]:
    if cards := load.listing([_LM_STUDIO_MEMORY]):
        whole, free = (int(sum(float(hit.groups[column]) for hit in cards) * 1e9) for column in (1, 2))
        return Fact(whole, cards[0].source), Fact(free, cards[0].source)
    both, free_lines = load.listing(_MEMORIES), load.listing(_FREES)
    wholes = both or _first_table(load.log[_WHOLE])
    vram = total_size(both, 1) or total_size(wholes)
    planned = load.before(_PLANNED_FREE)[-1:]
    if planned and not free_lines:
        return vram, total_size(planned) if len(wholes) <= planned[0].value.count("B") else total_size(both)
    # A paste may show the memory of some GPUs, and what is free on others.
    used = {hit.value for hit in load.after(WEIGHTS) if is_on_gpu(hit)}
    if free_lines and len(used) > len(free_lines):
        return vram, None
    return vram, total_size(free_lines if len(free_lines) >= len(wholes) else both)


def _first_table(rows: Sequence[Hit]) -> list[Hit]:
    """nvidia-smi may be pasted more than once."""
    table = list(rows[:1])
    for row in rows[1:]:
        if row.line - table[-1].line <= 4:
            table.append(row)
    return table
