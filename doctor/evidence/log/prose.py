"""Whether a program printed a phrase or a person wrote it, and if a person, whether they saw it happen.

In a thread people deny errors, guess at them and search for them, all in the errors' own words. Only the plainest
wordings count: to take a denial for a report costs less than to hide a real error.
"""

import re
from typing import Literal

from doctor.evidence.log.scan import Hit

Voice = Literal["printed", "retold", "guessed", "denied"]

# A log level, a time, or a name with a colon at the start of the line.
_LOGGED = re.compile(r"level=|\b(?:ERROR|WARN(?:ING)?|INFO)\b|Error: |\d\d:\d\d:\d\d|^\W*[a-z]+_\w+: |NVRM: ")
_SEARCH = re.compile(r"\b(?:e?grep|rg|findstr)(?: -\S+)* (?:'[^']*|\"[^\"]*|\S*)$")
# An option in a program's `--help`.
_USAGE = re.compile(r"\s*-[a-z]+(?: [A-Z]+)?, +--[a-z]")
_DENIAL = re.compile(
    r"(?:\b(?:is|was|am) not|\b(?:is|was)n't|(?:^\W*|\bis )no|\b(?:never|don't|didn't) (?:see|saw|get|got|have))"
    r"(?: (?:an?|any|using|in))?(?: CUDA)?[\s\"'`]*$",
    re.I,
)
_DENIAL_INSIDE = re.compile(r"\bit is not\b|\bif you\b", re.I)
_DENIAL_AFTER = re.compile(r"[\"'`]* (?:is|was) not the\b")
# PyTorch's warning about a card that it has no code for ends in "If you want to use the NVIDIA ...".
_ASIDE = re.compile(
    r"\b(?:whether|have you|if you(?! want to use the (?:NVIDIA|GeForce|Tesla|Quadro))|last (?:week|month|year))\b",
    re.I,
)
_QUOTING = re.compile(r"(?<= )`[^`]*$")
_GUESS = re.compile(r"\b(?:maybe|perhaps|could (?:it|this) be|thinks?|your problem)\b", re.I)
_PERSON = re.compile(r"\bI(?:'m|'ve| (?:am|was|have|had|now|also|still|get|got|see|saw|ran|run|tried))\b|\b[Mm]y \w")


def voice(hit: Hit) -> Voice:
    before = hit.before.replace("\u2019", "'")
    if _SEARCH.search(before) or _USAGE.match(hit.text):
        return "denied"
    sentence = re.split(r"[.!?]\s+", before)[-1]
    # What follows a colon or a `but` is told as a fact, whatever came before it. A colon in a quotation is not theirs.
    claim = re.split(r":\s|\bbut\b", _QUOTING.sub("", sentence))[-1]
    # A program, too, may tell its user what to do if something happens.
    if _DENIAL_INSIDE.search(hit.words) or _ASIDE.search(claim):
        return "denied"
    if _LOGGED.search(before):
        return "printed"
    if _DENIAL.search(sentence) or _DENIAL_AFTER.match(hit.after):
        return "denied"
    if _GUESS.search(claim):
        return "guessed"
    return "retold" if _PERSON.search(sentence) else "printed"


def stated(hits: list[Hit]) -> list[Hit]:
    """For facts about the machine. "Maybe it is because of WSL" still says that there is WSL."""
    return [hit for hit in hits if voice(hit) != "denied"]
