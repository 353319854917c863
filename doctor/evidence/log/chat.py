"""A chat in a terminal. What its user asks and its model answers may name any error, and is none.

To hide a real error costs more than a false alarm, so an answer counts as one only if its own speed follows it.
"""

import re
from typing import NamedTuple

from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log

# llama.cpp's prompt looks like Markdown's quote. It comes right after the list of commands, or an answer's speeds.
_ASKED = r"(?:^\x20+/\w+\x20[^\n]*|Generation: [\d.,]+ t/s \])\n\n+>\x20\S"
_ASKED_OF_OLLAMA = r"^>>>\x20\S"
_ANSWERED = r"^\[ Prompt: [\d.,]+ t/s \| Generation: ([\d.,]+)|^total duration:\x20+(\d[\d.]*)"
_BROKEN_OFF = r"/exit or Ctrl\+C|\bollama\x20run\x20|^>\x20\S|^Aborted|^terminate called|\(core dumped\)"
PATTERNS = (_ASKED, _ASKED_OF_OLLAMA, _ANSWERED, _BROKEN_OFF)

# Python's prompt looks like ollama's, and so do the steps of ollama's installer.
NO_QUESTION = (
    r"[(=]|\bimport\b|\w\.\w|>\x20\w+ing\b"
    r"|>\x20(?:/|Send a message|Install|The Ollama API|\w+ GPU (?:ready|installed))"
)
# An engine's own line in the middle of a turn has a time, a level or the name of a function.
_LOGGED = re.compile(
    r"\d\.\d\d\.\d{3}\.\d{3} |\d:\d\d:\d\d|level=|^\W?(?:\w+_\w+|decode|init|warning|error): |^(?:srv|slot) "
)
_LONGEST_TURN = 200  # lines


class _Turn(NamedTuple):
    start: int
    speed: Hit


def is_talk(hit: Hit, log: Log) -> bool:
    """It is a question, or part of an answer that came to its end."""
    if _asks_ollama(hit.line, log):
        return True
    if (turn := _turn_of(hit.line, log)) is None:
        return False
    # llama.cpp prints its speeds after a failed request too, as zeros.
    return turn.start == hit.line or (bool(turn.speed.value.strip("0.,")) and not _LOGGED.search(hit.context))


def is_question(hit: Hit, log: Log) -> bool:
    turn = _turn_of(hit.line, log)
    return (turn is not None and turn.start == hit.line) or _asks_ollama(hit.line, log)


def _asks_ollama(line: int, log: Log) -> bool:
    return any(hit.text.rstrip().endswith("?") for hit in log.between(_ASKED_OF_OLLAMA, line, line))


def _turn_of(line: int, log: Log) -> _Turn | None:
    """The turn that this line is in, if nothing else began or died before its speed."""
    first, last = line - _LONGEST_TURN, line + _LONGEST_TURN
    prompts = [hit.lines[-1] for pattern in (_ASKED, _ASKED_OF_OLLAMA) for hit in log.between(pattern, first, last)]
    if (start := max((each for each in prompts if each <= line), default=None)) is None:
        return None
    end = next(iter(log.between(_ANSWERED, start, start + _LONGEST_TURN)), None)
    if end is None or end.line <= line or any(start < each < end.line for each in prompts):
        return None
    asked = log.between(_ASKED_OF_OLLAMA, start, start)
    if any(says(NO_QUESTION, hit.text.rstrip()) for hit in asked) and not _asks_ollama(start, log):
        return None
    return None if log.between(_BROKEN_OFF, start + 1, end.line) else _Turn(start, end)
