"""What the rest of a log says of a failure that gives no reason: memory was short, or the CPU is old."""

from itertools import pairwise

from doctor.diagnosis.rules.leads import Lead, Weigher
from doctor.diagnosis.rules.oversize import BYTES_AT_4_BITS
from doctor.evidence.known import Evidence
from doctor.evidence.signs import Sighting
from doctor.evidence.source import Source

USUAL_MODEL = 7  # billions of parameters
_BESIDE_THE_WEIGHTS = 3.5  # GB for the system and the context
_UNMEASURED_CARD = 24  # GB
_METALS_SHARE = 0.75
_SPLITS = ("row", "tensor", "graph")
_TOO_LARGE_FOR_MOST = 200  # billions of parameters


def short_of_memory(lead: Lead, evidence: Evidence, *, unnamed_model: int | None = None) -> Lead | None:
    """`unnamed_model` is the size to assume, in billions of parameters, where the log gives none."""
    return _warned(lead, evidence) or _outsized(lead, evidence, unnamed_model)


def _warned(lead: Lead, evidence: Evidence) -> Lead | None:
    """By itself, such a warning tells only of a slow run."""
    for each in evidence.signs:
        if each.sign.id == "memory.vram" and each.sign.depth == "slow":
            summary = "The program failed after it had warned that the GPU's memory is short."
            sources = (*each.sources, *lead.sources)
            return Lead("memory.vram", lead.depth, "possible", summary, sources, (lead.id,), each.sign.advice)
    return None


def _outsized(lead: Lead, evidence: Evidence, unnamed_model: int | None) -> Lead | None:
    ram, model = seen(evidence, "ram-size"), seen(evidence, "model-size")
    billions = int(model.value) if model else unnamed_model
    # One command pulls any of ollama's models, so people try those that they cannot hold.
    untried = evidence.run.app == "ollama" and not evidence.finished
    if untried and model and not ram and int(model.value) >= _TOO_LARGE_FOR_MOST:
        summary = (
            f"The program failed without a reason, and few machines have the memory for {billions} billion parameters."
        )
        return Lead("memory.host", lead.depth, "possible", summary, (*lead.sources, model.sources[0]), (lead.id,))
    if not (ram and billions) or billions * BYTES_AT_4_BITS + _BESIDE_THE_WEIGHTS <= _room(int(ram.value), evidence):
        return None
    which = f"a model of {billions} billion parameters" if model else "most models"
    summary = f"The program failed without a reason, and {ram.value} GB of RAM is little for {which}."
    sources = (*lead.sources, ram.sources[0], *(model.sources[:1] if model else ()))
    return Lead("memory.host", lead.depth, "possible", summary, sources, (lead.id,))


def _room(ram: int, evidence: Evidence) -> float:
    """The GB that a model may take, in RAM and on the cards."""
    if evidence.system == "macos":
        return ram * _METALS_SHARE
    if evidence.run.vram:
        return ram + evidence.run.vram.value / 1e9
    return ram + _UNMEASURED_CARD * (evidence.gpu_count or len(evidence.gpus))


def small_board(lead: Lead, evidence: Evidence) -> Lead | None:
    if not (board := seen(evidence, "small-board")):
        return None
    summary = "The process that runs the model died on a small board, most often for lack of RAM."
    return Lead("memory.host", lead.depth, "possible", summary, (*lead.sources, *board.sources), (lead.id,))


def old_cpu(lead: Lead, evidence: Evidence) -> Lead | None:
    """ollama picks its code by the CPU, and a program that has answered runs on this one."""
    if not (cpu := seen(evidence, "old-cpu")) or evidence.run.app == "ollama" or evidence.answered:
        return None
    summary = "The program died without a reason on a CPU that has no AVX2, which most builds use."
    sources = (*lead.sources, cpu.sources[0])
    return Lead("cpu.illegal-instruction", lead.depth, "possible", summary, sources, (lead.id,))


def large_pages(lead: Lead, evidence: Evidence) -> Lead | None:
    """A program that has come as far as a model or a GPU runs on this kernel."""
    run = evidence.run
    began = run.loading or run.started or run.backends_loaded or run.layers or evidence.finished
    if not (kernel := seen(evidence, "large-pages")) or began or run.app in ("pytorch", "vllm"):
        return None
    summary = (
        "The program crashed as it started, on a kernel with pages of 64 KiB: most often it was built for smaller."
    )
    return Lead(lead.id, lead.depth, "likely", summary, (*lead.sources, kernel.sources[0]), advice="launch.large-pages")


def split_layers(evidence: Evidence) -> Source | None:
    """The command that splits each layer over several GPUs."""
    for command in evidence.run.commands:
        if any(flag in ("-sm", "--split-mode") and mode in _SPLITS for flag, mode in pairwise(command.value)):
            return command.source
    return None


def seen(evidence: Evidence, topic: str) -> Sighting | None:
    return next((each for each in evidence.signs if each.sign.topic == topic and each.voice != "guessed"), None)


_CIRCUMSTANCES = (
    *("small-board", "old-cpu", "ram-size", "model-size", "musl", "large-pages"),
    *("go-frame", "step", "foreign-model", "long-prompt", "default-layers", "drafting"),
)
"""The topics of signs that are no fault, and only help to explain one."""
TOPICS: dict[str, Weigher] = dict.fromkeys(_CIRCUMSTANCES, lambda *_: None)
