"""Whether a log sets two versions' speeds side by side, and the later one is slower."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from doctor.evidence.known import Pace, Slowdown
from doctor.evidence.log import starts
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log

_DOTTED = r"v?(\d\.\d{1,3}(?:\.\d{1,3})?)"
_APP = r"koboldcpp|ollama|vllm|LM.Studio|llama.cpp.python|llamafile"
# llama-bench and koboldcpp's benchmark name it below their speeds.
_CLOSING = rf"\bbuild: [0-9a-f]{{7,10}} \((\d{{3,5}})\)|Benchmark Completed - {_DOTTED}"
_VERSION = (
    rf"{_CLOSING}|\b(?:version|build)(?::| =) (\d{{3,5}}) \(|\(build (\d{{4,5}}), commit|\b(?-i:b)(\d{{4,5}})\b"
    rf"|(?:{_APP}|runtime|\bversion)(?:\x20is)?[-=:*\[\x20]{{1,4}}{_DOTTED}\b|\b(?:on|with|in)\x20v?(\d\.\d\d?\.\d\d?)\b"
    rf"|^[|*#\x20]{{0,4}}{_DOTTED}\**(?::|\x20[-|]\x20|<EOL>)"
)
_WHEN = r"^[*#\x20]{0,4}(before|after)(?::|\x20(?:the\x20)?up(?:date|grad))"
_NUMBER = r"\d{1,5}(?:\.\d{1,3})?"
_UNIT = r"(?:tok(?:en)?s?(?:/|\x20per\x20)s|t/s|tps\b|(ms/T)\b)"
_SPEED = rf"[\d*]\x20?{_UNIT}"
# In a table, only the head names the unit.
_HEAD = r"\|\x20*(?:t/s|tok(?:en)?s?/s\w*|tps)\x20*(?:\||<EOL>)"
_CELL = r"\|\x20*(\d{1,5}\.\d{1,3})(?:\x20\xc2\xb1\x20[\d.]+)?\x20*\|?<EOL>"
_UNSTEADY = r"sampl\w+ time|Avg \w+ throughput|progress|est\. speed"

PATTERNS = (_VERSION, _WHEN, _SPEED, _HEAD, _CELL)

_SLOWER = 0.95
_MOST_LINES = 40
"""More speeds than this are a server's, whose requests cannot be compared."""

Measure = tuple[str, int]
"""What was timed: a line's words without its numbers, and which of its speeds."""


def slowdown(log: Log) -> Slowdown | None:
    lines = {hit.line: hit for hit in (*log[_SPEED], *(log[_CELL] if log[_HEAD] else ()))}
    timed = [hit for hit in sorted(lines.values()) if not says(_UNSTEADY, hit.text)]
    if not 2 <= len(timed) <= _MOST_LINES or len(starts.models(log)) > 1:
        return None
    apps = {re.sub(r"\W", "", app).lower() for hit in log[_VERSION] for app in re.findall(_APP, hit.text, re.I)}
    return (_worst(timed, log[_VERSION]) if len(apps) < 2 else None) or _worst(timed, log[_WHEN])


def _worst(timed: Sequence[Hit], labels: Sequence[Hit]) -> Slowdown | None:
    """The largest loss in any one measure. Of a version's tries, the fastest counts."""
    paces: dict[Measure, dict[str, Pace]] = defaultdict(dict)
    for hit in timed:
        if label := _label_of(hit, labels):
            for measure, speed in _speeds(hit):
                known = paces[measure].get(label.value)
                if known is None or speed > known.speed:
                    paces[measure][label.value] = Pace(label.value, speed, (label.source, hit.source))
    groups = [list(versions.values()) for versions in paces.values()]
    if len(groups) == 2 and all(len(group) == 1 for group in groups):
        # A person tells of the two in different words.
        groups = [groups[0] + groups[1]]
    pairs = (Slowdown(old, new) for group in groups for old in group for new in group if _precedes(old, new))
    return min((pair for pair in pairs if pair.share <= _SLOWER), key=lambda pair: pair.share, default=None)


def _label_of(speed: Hit, labels: Sequence[Hit]) -> Hit | None:
    earlier = [label for label in labels if label.line <= speed.line]
    later = next((label for label in labels if label.line > speed.line), None)
    if later and says(_CLOSING, later.text) and (says(_CELL, speed.text) or later.line - speed.line <= 2):
        return later
    # A line that names two versions does not say whose speed it gives.
    nearest = {label.value for label in earlier if label.line == earlier[-1].line}
    return earlier[-1] if len(nearest) == 1 else None


def _speeds(hit: Hit) -> Iterator[tuple[Measure, float]]:
    """In tokens a second."""
    words = " ".join(re.findall(r"\b(?![bv]\d)[a-z]\w*", hit.text.lower()))
    found = re.findall(rf"({_NUMBER})\**\x20?{_UNIT}", hit.text, re.I)
    if not found and says(_CELL, hit.words):
        found = [(hit.value, "")]
    for index, (number, per_token) in enumerate(found):
        if float(number):
            yield (words, index), 1000 / float(number) if per_token else float(number)


def _precedes(old: Pace, new: Pace) -> bool:
    if not old.version[0].isdecimal():
        return (old.version.lower(), new.version.lower()) == ("before", "after")
    first, second = ([int(part) for part in pace.version.split(".")] for pace in (old, new))
    return (len(first) > 1) == (len(second) > 1) and first < second
