"""Garbage that shows only where text is known to be a model's: in a reply, or pieced together from its tokens."""

import re
from collections.abc import Iterator
from itertools import takewhile

from doctor.evidence.known import Fact, Flaw
from doctor.evidence.log import noise
from doctor.evidence.log.chat import NO_QUESTION
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log
from doctor.evidence.log.tables import cues

_REPLY, _LONG_REPLY = 12, 40  # lines
_LEAST_TOKENS, _TOKENS = 8, 32
_CLOSE = re.compile(r"""(?<!\\)["'](?:, ?["']|, \w+=|,?$| ?[})]|:\d+ \])| [\d.]+%\)""")
_NO_REPLY = r"^\W*>>>|level=|Error|\w_\w+:\x20|\x20t/s|duration:|\$\x20|\d%"
# llama.cpp's prompt looks like Markdown's quote.
_ENDS_A_REPLY = rf"^\W*>\x20|{_NO_REPLY}"
_OF_A_STREAM = r"eval: \[|tokens\) \[|\Wdelta\W|\Wdone\W+false|finish_reason\W+null"
_QUOTED = re.compile(r"""(?:^|[>:] )(["'])(.*)\1\s*$""")
_ATTRIBUTE = re.compile(r"(?:=|\b(?:import|return|in))\s+[\w.]+\.assistant|^\s*[\w.]+\.assistant")
# A token that no model is trained to write, outside a sentence about it; or ten times a word that makes no list.
_NEVER_WRITTEN = re.compile(r"(?:^\s*|\w|>\s*)<unused\d+>(?! [a-z])|\b((?:you|the|and|of|to|is|am|it), )\1{9}")
_CHANNEL = re.compile(r"\Sassistantfinal|^<\|channel\|>analysis")
_TURN = re.compile(r"\S\s*(?:<\|(?:im_end|im_start|eot_id|start_header_id|end|user|assistant)\|>|<end_of_turn>)\s*\S")
# A chat's reply comes without its stop token, if the engine knows it for one.
_LEFT_IN = re.compile(r"\w.*(?<![a-z] )(?:<\|(?:im_end|eot_id|end)\|>|<end_of_turn>)\s*$", re.S)
# An answer about templates shows their marks as code, and a template has blanks.
_SHOWN = re.compile(r"```.*?```|`[^`\n]+`|^\s*\{\{.*", re.S)
_OF_A_CHAT = r"role\W+assistant\W+content"


def flaw_in(log: Log) -> Fact[Flaw] | None:
    labelled = _labelled(log)
    for hit, answer in (*labelled, *_replies(log), *_endings(log), *_printed(log), *_streamed(labelled)):
        if noise.is_broken_answer(answer) or _NEVER_WRITTEN.search(answer):
            return Fact("garbage", hit.source)
        if _CHANNEL.search(answer):
            return Fact("channels", hit.source)
        said = _SHOWN.sub(" ", answer)
        if _TURN.search(said) or (hit.value and _LEFT_IN.search(said) and says(_OF_A_CHAT, hit.text)):
            return Fact("template", hit.source)
        if noise.repeats_a_sentence(answer):
            return Fact("loop", hit.source)
    # Of lines that are all alike the scan keeps too few for a run.
    tokens = _tokens(labelled)
    if len(tokens) >= _LEAST_TOKENS and len({text for _, text in tokens}) == 1 and tokens[0][1].strip().isalpha():
        return Fact("garbage", tokens[0][0].source)
    # A prompt that is printed has the same marks, after a turn of the user's.
    turns = [] if log[cues()["users-turn"]] else log[cues()["own-turn"]]
    turn = next((hit for hit in turns if not _ATTRIBUTE.search(hit.text)), None)
    return Fact("template", turn.source) if turn else None


def is_in_a_reply(hit: Hit, log: Log) -> bool:
    """Words between a question to ollama and its next prompt are the model's, whatever they speak of."""
    before = log.between(cues()["question"], hit.line - _LONG_REPLY, hit.line - 1)
    after = log.between(cues()["question"], hit.line + 1, hit.line + _LONG_REPLY)
    return bool(before and after) and not says(NO_QUESTION, before[-1].text) and not says(_NO_REPLY, hit.context)


def first_reply(log: Log) -> Hit | None:
    """The start of an answer in a chat on a terminal, whatever it says."""
    for turn in (*log[cues()["question"]], *log[cues()["models-turn"]]):
        after = [hit for hit in log.between(cues()["line"], turn.line + 1, turn.line + 2) if hit.text.strip("> ")]
        if after and not says(NO_QUESTION, turn.text) and not says(_NO_REPLY, after[0].context):
            return after[0]
    return None


def _labelled(log: Log) -> list[tuple[Hit, str]]:
    """By a field of JSON, a speaker's name or a trace of tokens."""
    hits = (hit for hit in log[cues()["answer"]] if not _is_a_request(hit, log))
    return [(hit, _CLOSE.split(hit.words.removeprefix(hit.value))[0].replace("\\n", "\n")) for hit in hits]


def _is_a_request(field: Hit, log: Log) -> bool:
    return says("prompt", field.before) or bool(log.between(cues()["users-role"], field.line - 1, field.line))


def _replies(log: Log) -> Iterator[tuple[Hit, str]]:
    for question in log[cues()["asked"]]:
        after = log.between(cues()["line"], question.line + 1, question.line + _REPLY)
        reply = list(takewhile(lambda hit: not says(_ENDS_A_REPLY, hit.text), after))
        if reply and not says(NO_QUESTION, question.text):
            yield reply[0], "\n".join(hit.text for hit in reply)


def _endings(log: Log) -> Iterator[tuple[Hit, str]]:
    """The last lines of an answer, before its speed."""
    for speed in log[cues()["after-a-reply"]]:
        before = log.between(cues()["line"], speed.line - _REPLY, speed.line - 1)
        reply = list(takewhile(lambda hit: not says(_ENDS_A_REPLY, hit.text), reversed(before)))[::-1]
        if reply:
            yield reply[0], "\n".join(hit.text for hit in reply)


def _printed(log: Log) -> Iterator[tuple[Hit, str]]:
    """A string that a script prints as soon as vLLM has finished its prompts."""
    for done in log[cues()["batch-done"]]:
        for hit in log.between(cues()["line"], done.line + 1, done.line + 1):
            if quoted := _QUOTED.search(hit.text):
                yield hit, quoted[2].replace("\\n", "\n")


def _tokens(labelled: list[tuple[Hit, str]]) -> list[tuple[Hit, str]]:
    return [(hit, text) for hit, text in labelled if text and says(_OF_A_STREAM, hit.text)]


def _streamed(labelled: list[tuple[Hit, str]]) -> Iterator[tuple[Hit, str]]:
    """The first tokens and the last: an answer may go wrong only as it grows."""
    tokens = _tokens(labelled)
    for some in (tokens[:_TOKENS], tokens[-_TOKENS:]) if len(tokens) >= _LEAST_TOKENS else ():
        yield some[0][0], "".join(text for _, text in some)
