"""The lines that may tell of a fault in words which no sign knows, each with the known messages that it reads like."""

import re
from collections.abc import Iterator, Sequence

from doctor.evidence.log import answers, chat, harmless, likeness
from doctor.evidence.log.patterns import says
from doctor.evidence.log.prose import voice
from doctor.evidence.log.scan import Hit, Log
from doctor.evidence.log.tables import any_of, cues
from doctor.evidence.signs import Likeness, Sighting, Suspect, Task

_MOST_LINES = 40
_FEW = 10
_NEAR = 20  # lines
_LONGEST_WRAPPER = 45  # letters; a longer match takes in the reason too
_WARNED = r"\bwarn|\wWarning|(?:^|\x20)(?-i:[WID])\x20|\bINFO\b|\bdebug|level=TRACE"
_SOURCE_CODE = re.compile(
    r'File "|\braise \w|Traceback \(|\bexcept [\w(]|\bself\.\w|\breturn \w+[.(]|^\s*(?:#|//|if )'
    rf"|{harmless.LISTING}"
)
_RAISE = re.compile(r"\braise \w+\(f?[\"']")
# Of a report on the machine, such as `nvidia-smi -q` or `collect_env`.
_ROW = re.compile(r"[:=] +(?:No|None|N/A|Not \w+|Could not collect|\d+)\s*$|^\W*Vulnerability |^\W*\|.*\|$")
TASKS: dict[Task, str] = {
    "compiling": (
        r"cmake|\bmake\b|nvcc|hipcc|ninja|\bg(?:cc|\+\+)|clang|cl\.exe|\bld\b|compil|\bbuil[dt]|setup\.py|\bpip\b"
        r"|\.(?:c|cpp|cu|cuh|h)[:(]\d+[:,)]\d*\W+(?:fatal\x20)?error|\b(?:C|LNK|MSB)\d\d\d\d\b|CUDA_HOME"
    ),
    "conversion": r"conver[ts]|quantiz|hf-to-gguf|gguf[_-]writer|ollama create|Modelfile|gathering model",
}


def suspects(log: Log, seen: Sequence[Sighting]) -> Iterator[Suspect]:
    if any(each.sign.depth == "cause" and each.voice == "printed" and not each.only_warned for each in seen):
        return
    lasting = (each.sign for each in seen if not (each.outlived and each.sign.topic == "any-error"))
    vague = {any_of(sign.messages): sign for sign in lasting if sign.vague}
    errors = [hit for pattern in vague for hit in log[pattern]]
    wrappers = [hit for pattern, sign in vague.items() if sign.depth == "failure" for hit in log[pattern]]
    known = {source.line for each in seen if each.sign.depth == "slow" for source in each.sources}
    tasks = frozenset(task for task, pattern in TASKS.items() if log[pattern])
    for hit in (hit for hit in _complaints(log, errors) if hit.line not in known):
        warned = says(_WARNED, hit.context)
        yield Suspect(hit.source, hit.context, _reason(hit, wrappers), warned, _ends(hit, log), bool(errors), tasks)


def likenesses(suspect: Suspect) -> Iterator[Likeness]:
    nearest = likeness.nearest(suspect.reason)
    # A sign knows this very line and passed it over. That stands, unless the program then failed.
    if not suspect.failed and any(says(example.message.pattern, suspect.line) for example, _ in nearest[:_FEW]):
        return
    for example, score in nearest:
        sign = example.sign
        if sign.task in (None, *suspect.tasks) and not (sign.unless and says(sign.unless, suspect.line)):
            yield Likeness(suspect, sign, example.message.example, score)


def _complaints(log: Log, errors: Sequence[Hit]) -> list[Hit]:
    """What a program complained of before it last served or answered did not stop it."""
    last = max((hit.line for hit in errors), default=None)
    progress = log[harmless.FINISHED] + ([] if errors else log[harmless.GPU_BUFFER])
    start = max((hit.line for hit in progress if last is None or hit.line < last), default=0)
    # Of several matches in one line, the one that shows most of it.
    hits = sorted((*errors, *_troubles(log, errors)), key=lambda hit: len(hit.context))
    lines = sorted({hit.line: hit for hit in hits if hit.line > start}.values())
    lines = [hit for hit in lines[-2 * _MOST_LINES :] if _is_a_message(hit, log)][-_MOST_LINES:]
    voices = ("printed", "retold") if errors else ("printed",)
    heard = (hit for hit in lines if voice(hit) in voices and not chat.is_talk(hit, log))
    return [hit for hit in heard if not harmless.is_excused(hit, log)]


def _troubles(log: Log, errors: Sequence[Hit]) -> list[Hit]:
    """Every start is full of such words, so they count only near a failure, or else near the log's end."""
    ends = {hit.line for hit in errors or log.ending}
    hits = (hit for hit in log[cues()["trouble"]] if not ends or any(abs(hit.line - end) <= _NEAR for end in ends))
    return [hit for hit in hits if not (says(cues()["routine"], hit.context) or answers.is_in_a_reply(hit, log))]


def _is_a_message(hit: Hit, log: Log) -> bool:
    if _RAISE.search(hit.context) and log.ending and log.ending[-1].line in hit.lines:
        # The traceback was cut off before the error, whose words stand in this line too.
        return True
    return not (_SOURCE_CODE.search(hit.context) or _ROW.search(hit.context))


def _ends(hit: Hit, log: Log) -> bool:
    return any(last.line in hit.lines for last in log.ending)


def _reason(hit: Hit, wrappers: Sequence[Hit]) -> str:
    """The line without such words as `error loading model`, which stand before any reason."""
    text = hit.text
    for wrapper in wrappers:
        if wrapper.line == hit.line and len(wrapper.words) < _LONGEST_WRAPPER:
            text = text.replace(wrapper.words, " ")
    return text
