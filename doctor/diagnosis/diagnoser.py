"""From the rules' leads to findings: ranks them, and words their advice. Every diagnosis ends here.

The table of advice is imported late, since a check of a healthy machine needs none of it.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import asdict, replace

from doctor.diagnosis.rules.leads import Lead
from doctor.evidence.known import Evidence
from doctor.evidence.signs import Blame, Confidence, Depth
from doctor.evidence.source import Source
from feed.base.findings import Finding, Fix

_SEVERITY = ("error", "no gpu", "warning", "info")
_CONFIDENCE = ("certain", "likely", "possible")
_QUOTED_LINES = 8

# Each layer stands on those before it, so between equal leads the earlier one is the cause.
_LAYERS = ("wsl", "driver", "device", "container", "loader", "jit", "rocm", "arch", "cpu", "memory", "model", "gpu")
_ACCESS = {"wsl", "driver", "device", "container"}


class Explanation(Finding, frozen=True):
    confidence: Confidence = "possible"
    blame: Blame = "unknown"
    decide: str | None = None
    """The one command that settles it, where the evidence does not."""
    advisory: str | None = None
    """The upstream page of a known bug."""


def report(evidence: Evidence, leads: Iterable[Lead]) -> tuple[Finding, ...]:
    """A finding for each lead, the root cause first. For a probe's tests, each of which met a fault of its own."""
    return tuple(_finding(lead, evidence, tested=True) for lead in sorted(leads, key=_rank))


def conclude(evidence: Evidence, leads: Iterable[Lead]) -> tuple[Explanation, ...]:
    """For one run: the root cause, which alone may be an error; then its rivals, and whatever else is wrong."""
    ranked = sorted(leads, key=root_first)
    return tuple(_findings(ranked, evidence)) if ranked else ()


def root_first(lead: Lead) -> tuple[int, ...]:
    """Nothing shows in which order the faults of a run were met, so their layers stand for that."""
    return *_rank(lead), (*_LAYERS, _layer(lead)).index(_layer(lead))


def fix_for(lead: Lead, evidence: Evidence, *, tested: bool) -> Fix:
    """The lead's own, or else its entry in the table of advice."""
    if lead.fix:
        return lead.fix
    from doctor.diagnosis.advice.table import word

    return Fix(word(f"{{{lead.advice or lead.id}}}", evidence, lead.values, tested=tested), lead.commands, lead.env)


def _layer(lead: Lead) -> str:
    return lead.id.partition(".")[0]


def _rank(lead: Lead) -> tuple[int, ...]:
    # Where there is no GPU, that is what the warnings come down to.
    severity = _SEVERITY.index("no gpu" if (lead.id, lead.severity) == ("gpu.none", "info") else lead.severity)
    return severity, lead.depth, _CONFIDENCE.index(lead.confidence), not lead.advisory


def _findings(leads: Sequence[Lead], evidence: Evidence) -> Iterator[Explanation]:
    from doctor.diagnosis.advice.table import table

    root, others = leads[0], leads[1:]
    if root.confidence == "certain" and any(_is_second_fault(lead, root) for lead in others):
        # Both are real, but nothing says which of them the user is facing.
        root = replace(root, confidence="likely")
    agreeing = [
        source for lead in others if _kind(lead) == _kind(root) and not lead.advisory for source in lead.sources[:1]
    ]
    first = _explanation(replace(root, sources=(*root.sources, *agreeing)), evidence)
    yield first
    reported = {_kind(root)}
    for rival in root.rivals if root.confidence != "certain" else ():
        reported.add(rival)
        summary = f"Or, less likely: {table().causes[rival].words}."
        other = _explanation(Lead(rival, root.depth, "possible", summary, root.sources[:1]), evidence)
        yield replace(other, severity="warning", fix=Fix(other.fix.text), decide=first.decide)
    cited = {root.advisory}
    for lead in others:
        lesser = replace(lead, severity="info" if lead.severity == "info" else "warning")
        if lead.advisory and lead.advisory not in cited and not (root.advisory and lead.severity == "error"):
            cited.add(lead.advisory)
            yield _explanation(replace(lesser, confidence="possible"), evidence)
        elif _kind(lead) not in reported and (_is_second_fault(lead, root) or _also_holds(lead, root)):
            reported.add(_kind(lead))
            also = "" if evidence.probed else "Also in this log: "
            yield _explanation(replace(lesser, summary=also + lead.summary), evidence)


def _kind(lead: Lead) -> str:
    """One finding is given of each. Too many threads have the id of a slow build, and a cure of their own."""
    return "threads" if lead.advice in ("slow.threads", "running.threads") else lead.id


def _is_second_fault(lead: Lead, root: Lead) -> bool:
    """A cause of its own, and not a consequence of the root."""
    shared = bool(lead.sources) and lead.sources[0] in root.sources
    both_access = {_layer(lead), _layer(root)} <= _ACCESS
    return lead.id != root.id and lead.depth == Depth.CAUSE and not shared and not both_access


def _also_holds(lead: Lead, root: Lead) -> bool:
    """What stays true of a run once the root is cured."""
    if lead.id == "engine.cpu-fallback":
        shown = lead.severity != "warning" or lead.depth == Depth.SLOW
        guessed_from_its_line = lead.confidence == "possible" and set(lead.sources) <= set(root.sources)
        return shown and not guessed_from_its_line and _layer(root) in ("engine", "network", "input")
    return lead.id in ("engine.partial-offload", "engine.slow-build", "engine.stale-server") and (
        lead.confidence != "possible" or root.depth >= Depth.SLOW
    )


def _finding(lead: Lead, evidence: Evidence, *, tested: bool) -> Finding:
    return Finding(lead.id, lead.severity, lead.summary, _quote(lead.sources), fix_for(lead, evidence, tested=tested))


def _explanation(lead: Lead, evidence: Evidence) -> Explanation:
    from doctor.diagnosis.advice.table import table, word

    cause, finding, decide = table().causes[lead.id], _finding(lead, evidence, tested=False), None
    if lead.confidence != "certain":
        about_the_machine = any(table().causes[id].blame == "machine" for id in (lead.id, *lead.rivals))
        decide = word("{check}" if lead.rivals and about_the_machine else cause.decide, evidence, {})
        commands = tuple(dict.fromkeys((*finding.fix.commands, decide)))
        finding = replace(finding, fix=replace(finding.fix, commands=commands))
    blame, advisory = lead.blame or cause.blame, lead.advisory
    return Explanation(**asdict(finding), confidence=lead.confidence, blame=blame, decide=decide, advisory=advisory)


def _quote(sources: Sequence[Source]) -> tuple[str, ...]:
    """What a probe saw, then the lines of a log in their order."""
    seen = dict.fromkeys(source.text for source in sources if not source.line and source.text)
    lines: dict[int, str] = {}
    for source in sources:
        for number, text in enumerate(source.text.split("\n")[:3], source.line):
            if source.line and text.strip() and len(lines) < _QUOTED_LINES:
                lines.setdefault(number, text.strip())
    return (*seen, *(f"line {number}: {text}" for number, text in sorted(lines.items())))
