"""How much of a model is on the CPU, and whether the GPU has room for it."""

from msgspec.structs import replace

from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Run
from doctor.evidence.source import Source
from feed.base.text import size

_HELD = 0.25  # of the GPU's memory; a desktop takes less
_LEAST_HELD = 2_000_000_000  # bytes
_NEXT_TO_NOTHING = 1_000_000_000  # bytes; any card has more
LONG_CONTEXT = 8192  # tokens
HUGE_CONTEXT = 32768  # tokens
LEAST_EXPERTS = 3_000_000_000  # bytes; the embeddings, which always stay on the CPU, weigh less
OF_THE_GPU = ("driver.", "device.", "rocm.", "loader.", "container.", "wsl.")  # how the ids of such faults start


def cpu_share(run: Run) -> float | None:
    """How much of the model runs on the CPU, from 0 to 1."""
    if run.gpu_bytes and not run.gpu_bytes.value:
        return 1.0
    if run.cpu_share:
        return run.cpu_share.value
    if run.layers:
        return max(1 - run.layers.value.on_gpu / max(run.layers.value.total, 1), 0.0)
    if run.gpu_bytes:
        on_cpu = run.cpu_bytes.value if run.cpu_bytes else 0
        return on_cpu / (on_cpu + run.gpu_bytes.value) if on_cpu > LEAST_EXPERTS else 0.0
    return 1.0 if run.sees_no_gpu else None


def cite_placement(run: Run) -> tuple[Source, ...]:
    return cite(run.layers, run.cpu_share, run.gpu_bytes, run.cpu_bytes)


def _weights(run: Run) -> int:
    if run.model_bytes:
        return run.model_bytes.value
    return sum(fact.value for fact in (run.gpu_bytes, run.cpu_bytes) if fact)


def fits_now(run: Run) -> bool:
    """Whether the GPU is known to have room for the whole model as it is set up."""
    return (run.context_that_fits or 0) >= (run.context.value if run.context else 1)


def _would_fit_if_freed(run: Run) -> bool:
    if run.context_if_freed is None:
        return run.vram is not None and _weights(run) < run.vram.value
    as_set_up = run.context_if_freed >= (run.context.value if run.context else 1)
    return as_set_up or bool(run.context_if_freed and not run.context_that_fits)


def overfills(run: Run) -> bool:
    """Whether the weights alone would overfill the GPU, with nothing else on it."""
    room = run.vram or run.vram_free
    return run.context_that_fits == 0 or (room is not None and _weights(run) > room.value)


def held(run: Run) -> int:
    """The GPU's memory that other programs have, where that is more than a desktop takes."""
    if not run.vram or not run.vram_free:
        return 0
    taken = run.vram.value - run.vram_free.value
    if run.context_if_freed and not run.context_that_fits:
        return taken
    return taken if taken > max(_HELD * run.vram.value, _LEAST_HELD) else 0


def held_words(run: Run) -> str:
    who = " and ".join(holder.value for holder in run.holders) or "Something else"
    verb = "hold" if len(run.holders) > 1 else "holds"
    return f"{who} {verb} {size(held(run))} of the GPU's {size(run.vram.value if run.vram else 0)}."


def why_it_does_not_fit(run: Run, lead: Lead) -> Lead:
    def because(advice: str, why: str, *sources: Source) -> Lead:
        return replace(lead, advice=advice, summary=f"{lead.summary} {why}", sources=(*lead.sources, *sources))

    room = run.vram or run.vram_free
    if fits_now(run):
        return because("partial.room", "All of it would fit now.", *cite(run.vram_free))
    if held(run) and _would_fit_if_freed(run):
        return because("partial.held", held_words(run), *cite(run.vram_free, *run.holders))
    if run.vram_free and not run.vram and run.vram_free.value < _NEXT_TO_NOTHING:
        why = (
            f"Only {size(run.vram_free.value)} of the GPU's memory was free: most often something else holds the rest."
        )
        return because("partial.held", why, run.vram_free.source)
    cache = f", whose cache takes {size(run.kv_bytes.value)}" if run.kv_bytes else ""
    context = f"a context of {run.context.value} tokens{cache}" if run.context else f"a long context{cache}"
    long = bool(run.context and run.context.value > LONG_CONTEXT)
    long |= bool(run.kv_bytes and room and run.kv_bytes.value > _HELD * room.value)
    if overfills(run):
        sizes = f" ({size(_weights(run))}, for {size(room.value)})" if room else ""
        why = f"The weights alone are too large for the GPU{sizes}." + (f" It also has {context}." if long else "")
        return because("partial.weights-and-context" if long else "partial.weights", why, *cite(room))
    if run.context_that_fits:
        why = f"It has {context}; with {run.context_that_fits} the whole model would fit."
        return because("partial.context", why, *cite(run.context, run.kv_bytes))
    if run.neighbours and not (run.context and run.context.value > HUGE_CONTEXT):
        names = " and ".join(model.value for model in run.neighbours)
        return because("partial.neighbours", f"It shares the GPU with {names}.", *cite(*run.neighbours))
    if long:
        return because("partial.long", f"It has {context}.", *cite(run.context, run.kv_bytes, run.slots))
    return replace(lead, advice="engine.partial-offload")
