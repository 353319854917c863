"""Turns each sign that was seen into a lead, by the rule that its topic names."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from doctor.diagnosis.rules import placement, stale
from doctor.diagnosis.rules.leads import Lead, Weigher
from doctor.diagnosis.rules.printed import (
    builds,
    calls,
    circumstances,
    crashes,
    garbage,
    memory,
    models,
    no_gpu,
    parts,
    platforms,
    reasons,
    slow,
)
from doctor.evidence.known import Evidence
from doctor.evidence.signs import Depth, Progress, Sighting, Sign

Weighed = tuple[Sign, Lead]

_OF_A_REQUEST = ("input.usage", "network.failed")
_OF_A_FILE = ("model.access", "model.corrupt")
_WITH_MANY_MODELS = ("ollama", "lm-studio")


def each_sign(evidence: Evidence) -> list[Weighed]:
    weighed = [(each, lead) for each in evidence.signs if (lead := _weigh(each, evidence))]
    errors = [each for each, lead in weighed if _is_a_new_failure(each, lead)]
    fails_later = any(source.line > evidence.last_alive for each in errors for source in each.sources)
    return [(each.sign, _behind(lead) if fails_later and each.outlived else lead) for each, lead in weighed]


def _is_a_new_failure(sighting: Sighting, lead: Lead) -> bool:
    """A load that fails without a reason, or an error that says nothing, may be the earlier fault told again."""
    says_little = sighting.sign.vague and not sighting.sign.mid_answer
    return lead.severity == "error" and not says_little and sighting.sign.topic not in ("wording", "stage")


def _behind(lead: Lead) -> Lead:
    """One model or request failed, and the server then answered. That does not explain what fails afterwards."""
    if lead.severity != "error" or not lead.id.startswith(("model.", "input.")):
        return lead
    return replace(lead, summary=f"{lead.summary} The server answered after that.", severity="warning")


def together(weighed: Sequence[Weighed], evidence: Evidence) -> Iterator[Lead]:
    """With the leads that depend on what else failed."""
    failed = any(lead.severity == "error" and sign.topic != "hang" for sign, lead in weighed)
    # A log that stops tells of a hang only where nothing else went wrong.
    kept = ((sign, lead) for sign, lead in weighed if not (failed and sign.topic == "hang"))
    found = [parts.named(sign, memory.on_the_cpu(sign, lead, evidence), evidence) for sign, lead in kept]
    found = [stale.too_old_for_the_model(memory.filled_by_prompts(lead, evidence), evidence) for lead in found]
    found += filter(None, (crashes.backtrace(evidence, failed=failed), builds.unfit(evidence, failed=failed)))
    without_gpu = evidence.run.sees_no_gpu and placement.cpu_share(evidence.run) == 1
    traced = garbage.traced(found, evidence)
    for lead in platforms.reconsidered(traced, evidence) or reasons.with_reason(traced, evidence):
        yield replace(lead, rivals=tuple(id for id in lead.rivals if id != "memory.vram")) if without_gpu else lead


def _weigh(sighting: Sighting, evidence: Evidence) -> Lead | None:
    sign = sighting.narrowed
    summary, depth = sign.summary.replace("{}", sighting.value), Depth[sign.depth.upper()]
    lead = Lead(sign.id, depth, sign.confidence, summary, sighting.sources, sign.rivals, sign.advice, blame=sign.blame)
    if sighting.voice == "guessed":
        summary = f"Someone guesses this, but no output here shows it: {summary}"
        return replace(lead, depth=Depth.NOISE, confidence="possible", summary=summary, rivals=(), severity="warning")
    if sign.confidence == "certain" and (sighting.voice == "retold" or sighting.went_on):
        lead = replace(lead, confidence="likely")
    if sign.optional and sighting.only_warned:
        # The program went on without it, so a later failure has a better claim.
        lead = replace(lead, depth=max(lead.depth, Depth.SYMPTOM), confidence="likely")
    weighed = _against_the_facts(lead, sign, sighting, evidence)
    if weighed and _is_past(sign, sighting, evidence):
        summary = f"{weighed.summary} The program went on to serve."
        return replace(weighed, depth=Depth.NOISE, summary=summary, rivals=(), severity="warning")
    return weighed


def _is_past(sign: Sign, sighting: Sighting, evidence: Evidence) -> bool:
    """A server outlives its runner's crash, which is still a fault. It does not outlive what keeps it from starting."""
    if sign.topic in ("remark", "failed-request"):
        return False
    if sighting.went_on and (sign.past_once == "serves-soon" or sign.depth in ("failure", "noise")):
        return True
    needed = sign.past_once or (_enough_after_a_warning(sign, evidence) if sighting.only_warned else None)
    return sighting.outlived and needed in set(_progress(evidence))


def _enough_after_a_warning(sign: Sign, evidence: Evidence) -> Progress | None:
    if sign.id in _OF_A_FILE:
        return "runs-by-itself"
    of_a_request = sign.id in _OF_A_REQUEST and sign.depth != "noise"
    gpu_works = sign.id.startswith(placement.OF_THE_GPU) and placement.cpu_share(evidence.run) == 0
    return "runs" if of_a_request or gpu_works else None


def _progress(evidence: Evidence) -> Iterator[Progress]:
    """What it shows that this program still ran."""
    yield "runs"
    if len(evidence.models) <= 1:
        yield "runs-its-only-model"
    if evidence.run.app not in _WITH_MANY_MODELS:
        # A program that is started with one model had that model, and its own packages.
        yield "runs-by-itself"


def _against_the_facts(lead: Lead, sign: Sign, sighting: Sighting, evidence: Evidence) -> Lead | None:
    ruled = calls.by_the_rules(lead, sign, evidence)
    if ruled.sources != lead.sources:
        # Other lines settle it, which leaves nothing to guess.
        return ruled
    return TOPICS[sign.topic](ruled, sighting, evidence) if sign.topic else ruled


def _failed_request(lead: Lead, sighting: Sighting, evidence: Evidence) -> Lead | None:
    """Where no answer follows, it matters more than that the machine may lack a GPU."""
    if sighting.outlived and lead.id == "input.usage":
        return None
    return replace(lead, severity="warning", depth=lead.depth if sighting.outlived else Depth.SLOW)


def _elsewhere(*_: object) -> None:
    """For signs that become facts of the run, or that a rule outside this folder reads."""


TOPICS: dict[str, Weigher] = {
    **builds.TOPICS,
    **circumstances.TOPICS,
    **crashes.TOPICS,
    **memory.TOPICS,
    **models.TOPICS,
    **no_gpu.TOPICS,
    **slow.TOPICS,
    "remark": lambda lead, *_: replace(lead, severity="warning"),
    "failed-request": _failed_request,
    "near-the-end": lambda lead, sighting, _: lead if sighting.near_end else None,
    "unless-finished": lambda lead, _, evidence: replace(lead, severity="warning") if evidence.finished else lead,
    **dict.fromkeys(("hang", "wording", "stage"), lambda lead, *_: lead),
    "no-gpu-seen": _elsewhere,
    "advisory": _elsewhere,
    **dict.fromkeys(("last-resort", "still-writing", "long-request"), _elsewhere),
}
