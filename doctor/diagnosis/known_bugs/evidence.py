"""The advisories that fit a run of which there is evidence."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from doctor.diagnosis.known_bugs.matching import Invocation, context_option, match, program_name
from doctor.diagnosis.rules.leads import Lead, cite
from doctor.evidence.known import Evidence, Fact
from doctor.evidence.log.patterns import literal, says
from doctor.evidence.log.stacks import FRAME
from doctor.evidence.signs import Depth, Message, Sign
from doctor.evidence.source import Source
from feed.catalog.advisories import Advisory

_STANDARD_EXCEPTION = r"(?:instance of|exception of type) \W?std::"


def symptom_sign(advisory: Advisory) -> Sign:
    """What to look for in a log."""
    words = [words for words in advisory.symptoms if len(words.strip()) > 3]
    messages = tuple(Message(literal(each), each, advisory.link) for each in words)
    return Sign(id="engine.bug", depth="crash", confidence="possible", summary="", messages=messages, topic="advisory")


def known_bugs(evidence: Evidence, advisories: Sequence[Advisory], leads: Sequence[Lead]) -> Iterator[Lead]:
    """`leads` are those of the other rules, which say whether the run crashed."""
    run = evidence.run
    failures = (lead for lead in leads if lead.severity == "error" and lead.depth <= Depth.FAILURE)
    crash = next((lead for lead in failures if lead.id in ("engine.bug", "engine.failed")), None)
    for advisory in advisories:
        seen = [source for each in evidence.signs if each.sign == symptom_sign(advisory) for source in each.sources]
        symptoms = [source for source in seen if _at_fault(source, evidence)]
        for command in run.commands or (None,):
            known = match(advisory, _invocation(evidence, command))
            # Any program may throw a standard exception, so that tells only beside a command.
            telling = [line for line in symptoms if command or not says(_STANDARD_EXCEPTION, line.text)]
            if not known or not (known.complete or (telling and crash and run.engine)):
                continue
            sizes = cite(run.context, run.vocabulary) if known.largest_context else ()
            sources = (*symptoms[:1], *(crash.sources[:1] if crash else ()), *cite(command), *sizes)
            lead = Lead("engine.bug", Depth.CRASH, "possible", advisory.summary, sources, fix=known.fix)
            lead = replace(lead, advisory=advisory.link)
            if not crash:
                yield replace(lead, severity="warning")
            elif symptoms:
                lead = replace(lead, depth=Depth.ERROR, summary=f"{advisory.summary} The machine is not at fault.")
                yield replace(lead, confidence="certain" if known.complete else "likely")
            else:
                yield replace(lead, depth=Depth.SYMPTOM, confidence="likely")


def _invocation(evidence: Evidence, command: Fact[tuple[str, ...]] | None) -> Invocation:
    run = evidence.run
    arguments = command.value[1:] if command else ()
    return Invocation(
        engine=run.engine,
        version=run.version.value if run.version else None,
        program=program_name(command.value[0]) if command else None,
        arguments=arguments or None,
        gpu_count=evidence.gpu_count,
        context=context_option(arguments) or (run.context.value if run.context else None),
        vocabulary=run.vocabulary.value if run.vocabulary else None,
        architecture=run.architecture.value if run.architecture else None,
    )


def _at_fault(source: Source, evidence: Evidence) -> bool:
    """A function's name counts only in the faulting thread."""
    if not evidence.crash or not says(FRAME, source.text):
        return True
    return any(frame.line == source.line for frame in evidence.crash.stack)
