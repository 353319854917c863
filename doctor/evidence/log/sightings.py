"""Which signs a log shows, leaving out the lines that are harmless, denied or another vendor's."""

from collections.abc import Iterator, Sequence

from doctor.evidence.log import chat, harmless, wordings
from doctor.evidence.log.patterns import says
from doctor.evidence.log.prose import voice
from doctor.evidence.log.scan import Hit, Log
from doctor.evidence.log.tables import any_of, tables
from doctor.evidence.signs import Case, Sighting, Sign
from feed.hardware.device import Vendor

_WARNING = r"\bwarn|\x20[WI]\x20|debug"
_AMD_LIBRARY = r"amdhip|rocblas|hipblas|libhsa|amd_?smi|rocm_smi"
_RAISED = r"(?-i:[a-z]Error:\x20)|what\(\):"
_SOON = 49  # lines
_FEW = 5  # lines


def patterns(signs: Sequence[Sign]) -> tuple[str, ...]:
    return (*(any_of(sign.messages) for sign in signs), any_of(tables().cuda), any_of(tables().nvml))


def sightings(log: Log, signs: Sequence[Sign], vendor: Vendor | None) -> Iterator[Sighting]:
    errors: list[Hit] = []
    for sign in signs:
        hits = [hit for hit in _hits(log, sign) if _counts(hit, sign, log, vendor)]
        for how in ("printed", "retold", "guessed"):
            if heard := [hit for hit in hits if voice(hit) == how]:
                last = heard[-1].line
                if sign.vague and how != "guessed":
                    errors += (hit for hit in heard if not says(rf"{_WARNING}|\bINFO\b", hit.before))
                quoted = heard[::-1] if sign.latest else heard
                yield Sighting(
                    sign,
                    tuple(hit.source for hit in quoted[:3]),
                    quoted[0].value[:80],
                    how,
                    only_warned=all(says(rf"{_WARNING}|\bINFO\b", hit.context) for hit in heard),
                    went_on=bool(log.between(harmless.SERVING, last + 1, last + _SOON)),
                    outlived=harmless.last_alive(log) > last,
                    near_end=any(end.line - last <= _FEW for end in log.ending[-1:]),
                    raised=any(says(_RAISED, hit.context) for hit in heard),
                    case=next((case for case in sign.cases if _fits(case, quoted[0])), None),
                )
                break
    yield from wordings.worded(errors, log)


def _fits(case: Case, hit: Hit) -> bool:
    return says(case.line, hit.context) and says(case.value, hit.value)


def _hits(log: Log, sign: Sign) -> list[Hit]:
    """By its words, or by its return code."""
    hits = list(log[any_of(sign.messages)])
    for code, spellings in ((sign.cuda, tables().cuda), (sign.nvml, tables().nvml)):
        if code is not None:
            hits += [hit for hit in log[any_of(spellings)] if hit.value == str(code)]
    return sorted(hits, key=lambda hit: hit.line)


def _counts(hit: Hit, sign: Sign, log: Log, vendor: Vendor | None) -> bool:
    if sign.unless and says(sign.unless, hit.context):
        return False
    if sign.id != "engine.wrong-result" and chat.is_talk(hit, log):
        return False
    if sign.optional and says(rf"{_WARNING}|\bINFO\b", hit.context):
        # A program that supports both vendors warns of the library that this machine has no use for.
        unused = vendor == "amd" if sign.topic == "no-driver" else vendor != "amd" and says(_AMD_LIBRARY, hit.context)
        if unused:
            return False
    return not harmless.is_excused(hit, log, optional=sign.optional)
