"""A chat in a terminal. What its user asks and its model answers may name any error, and is none."""

import re

from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log

_ASKED = r"^>\x20\S"
_COMMANDS = r"/exit or Ctrl\+C"
_ASKED_OF_OLLAMA = r"^>>>\x20\S"
# llama.cpp prints its speeds after a failed request too, as zeros.
_ANSWERED = r"^\[ Prompt: [\d.,]+ t/s \| Generation: ([\d.,]+)"
_TIMED_BY_OLLAMA = r"^total duration:"
_OLLAMAS_OWN = r"^Error:\x20|level=(?:WARN|ERROR)"
PATTERNS = (_ASKED, _COMMANDS, _ASKED_OF_OLLAMA, _ANSWERED, _TIMED_BY_OLLAMA, _OLLAMAS_OWN)

# Python's prompt looks like ollama's, and so do the steps of ollama's installer.
NO_QUESTION = (
    r"[(=]|\bimport\b|\w\.\w|>\x20\w+ing\b"
    r"|>\x20(?:/|Send a message|Install|The Ollama API|\w+ GPU (?:ready|installed))"
)
# An engine's own line in the middle of a turn has a time, a level or the name of a function.
_LOGGED = re.compile(
    r"\d\.\d\d\.\d{3}\.\d{3} [EWID] |level=|^\W?(?:\w+_\w+|decode|init|warning|Error): |^(?:srv|slot) "
)
_LONGEST_TURN = 200  # lines


def is_talk(hit: Hit, log: Log) -> bool:
    """It is a question, or part of an answer that came to its end."""
    if is_question(hit, log):
        return True
    return (_in_a_turn_of_llama_cpp(hit.line, log) or _in_a_turn_of_ollama(hit.line, log)) and not _is_logged(hit)


def is_question(hit: Hit, log: Log) -> bool:
    if _questions(hit.line, hit.line, log):
        return bool(log.between(_ANSWERED, hit.line, hit.line + _LONGEST_TURN))
    return bool(log.between(_ASKED_OF_OLLAMA, hit.line, hit.line)) and _in_a_turn_of_ollama(hit.line, log)


def _questions(first: int, last: int, log: Log) -> list[Hit]:
    """llama.cpp's prompt looks like Markdown's quote, so it takes the chat's banner, or a question mark."""
    in_a_chat = log.between(_COMMANDS, 0, last)
    return [hit for hit in log.between(_ASKED, first, last) if in_a_chat or hit.text.rstrip().endswith("?")]


def _is_logged(hit: Hit) -> bool:
    return bool(_LOGGED.search(hit.context))


def _in_a_turn_of_llama_cpp(line: int, log: Log) -> bool:
    asked, ends = _questions(line - _LONGEST_TURN, line, log), log.between(_ANSWERED, line, line + _LONGEST_TURN)
    if not (asked and ends) or log.between(_ANSWERED, asked[-1].line, line - 1):
        return False
    return bool(ends[0].value.strip("0.,"))


def _in_a_turn_of_ollama(line: int, log: Log) -> bool:
    asked = log.between(_ASKED_OF_OLLAMA, line - _LONGEST_TURN, line)
    if not asked or log.between(_TIMED_BY_OLLAMA, asked[-1].line, line):
        return False
    ends = [
        end
        for each in (_ASKED_OF_OLLAMA, _TIMED_BY_OLLAMA)
        for end in log.between(each, line + 1, line + _LONGEST_TURN)
    ]
    if not ends or log.between(_OLLAMAS_OWN, asked[-1].line, min(ends).line):
        return False
    return says(r"^total duration|Send a message", min(ends).text) or not says(NO_QUESTION, asked[-1].text)
