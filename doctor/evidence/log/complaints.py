"""Faults for which no program prints an error: a refused GPU, garbage, a loop, a hang, a silent end, reloading."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import groupby, takewhile

from msgspec.structs import replace

from doctor.evidence.log import chat, harmless, noise, prose, starts
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log
from doctor.evidence.log.tables import cues
from doctor.evidence.signs import Sighting, Sign

_OF_A_PROGRAM = r"[_`/]|error|warn|fail|\bnot\b|waiting|retry"
_REPLY = 40  # lines
_BANNER = 6  # lines
_LOOP = 5  # times the same sentence
_SENTENCE = 30  # characters
_ONE_START = 2  # seconds; ollama logs a start once for each request that waited for it
_KEPT_ALIVE = 300  # seconds for which ollama keeps an idle model
_LAST_BATCH = 12  # lines

_REFUSED = Sign(id="engine.bug", depth="symptom", confidence="likely", summary="The GPU was refused.", topic="refusal")
_GARBAGE = Sign(
    id="engine.wrong-result",
    depth="crash",
    confidence="possible",
    summary="The output is garbage.",
    topic="garbage",
    rivals=("model.corrupt", "kernel.wrong-result"),
)
_CALLED_GARBAGE = replace(_GARBAGE, topic="called-garbage")
_LOOPING = Sign(
    id="engine.wrong-result",
    depth="crash",
    confidence="possible",
    summary="The model repeats itself, most often because of its template, its sampling or a context that is full.",
    advice="garbage.loop",
    rivals=("engine.bug",),
)
_HUNG = Sign(
    id="gpu.p2p",
    depth="crash",
    confidence="possible",
    summary="The log stops while several GPUs wait for each other. If it hung there, their link is the suspect.",
    topic="hang",
    rivals=("engine.bug",),
)
_LOCKED = Sign(
    id="engine.failed",
    depth="crash",
    confidence="possible",
    summary="The log stops while it waits for a lock on a kernel's build. If it stays there, a killed run left it.",
    topic="hang",
    advice="engine.stale-lock",
)
_TESTING_PEERS = Sign(
    id="engine.bug",
    depth="crash",
    confidence="possible",
    summary="The log stops in vLLM's own test of peer access between the GPUs. If it stays there, that test has hung.",
    topic="hang",
    advice="stalled.peer-test",
    rivals=("gpu.p2p",),
)
_STILL_LOADING = Sign(
    id="engine.failed",
    depth="noise",
    confidence="possible",
    summary="The log stops while ollama loads the model. If it stays there, most often the disk is slow or RAM short.",
    topic="remark",
    advice="engine.timeout",
)
_KEPT_WAITING = replace(
    _STILL_LOADING,
    summary="The log stops while a launcher waits for its engine. If it stays there, the load is slow or has hung.",
    topic="kept-waiting",
)
_NO_START = Sign(
    id="loader.missing-library",
    depth="failure",
    confidence="possible",
    summary="The log stops as the program starts. On Windows, a silent end there is most often a missing or old DLL.",
    topic="hang",
    advice="engine.no-start",
    rivals=("cpu.illegal-instruction", "engine.bug"),
)
_VANISHED = Sign(
    id="model.unsupported",
    depth="failure",
    confidence="possible",
    summary="The program ended without a word as it loaded the model, most often because it cannot run this one.",
    topic="ended",
    advice="engine.vanished",
    rivals=("engine.bug", "memory.vram", "cpu.illegal-instruction"),
)
_VANISHED_ANSWERING = Sign(
    id="engine.bug",
    depth="failure",
    confidence="possible",
    summary="The program ended without a word as it worked on a prompt, most often of a crash in its back end.",
    topic="ended",
    advice="engine.died-answering",
    rivals=("memory.vram", "memory.host"),
)
_UNPINNED = Sign(
    id="driver.error",
    depth="cause",
    confidence="likely",
    summary="The driver refused to pin memory, and not for lack of it, just before the program died.",
    advice="driver.pinning",
    rivals=("memory.host",),
)
_RELOADING = Sign(
    id="input.usage",
    depth="slow",
    confidence="possible",
    summary="ollama loads a model again and again. Most often the requests differ in `num_ctx` or in their model.",
    topic="remark",
    advice="slow.reloaded",
    blame="settings",
)
_GIVEN_UP = Sign(
    id="engine.failed",
    depth="slow",
    confidence="possible",
    summary="The client gave up while a long prompt was still being read. If nobody stopped it, its timeout ran out.",
    topic="unless-crawling",
    advice="slow.given-up-reading",
    blame="settings",
)


def complaints(log: Log) -> Iterator[Sighting]:
    ran = log[harmless.GPU_BUFFER] or log[harmless.FINISHED]
    written = _answers(log)
    locked, testing = _stops_at(log, "awaiting-lock"), _stops_at(log, "awaiting-peers")
    found = {
        _REFUSED: [] if ran else log[cues()["refusal"]][:1],
        _GARBAGE: _garbage(log, written)[:1],
        _CALLED_GARBAGE: prose.stated(log[cues()["garbled"]])[:1],
        _LOOPING: _loop(log, written)[:1],
        _LOCKED: locked,
        _TESTING_PEERS: testing,
        _HUNG: [] if locked or testing else _hang(log),
        _VANISHED: _silent_end(log),
        _VANISHED_ANSWERING: _ends_after(log, cues()["answering"]),
        _STILL_LOADING: _stops_at(log, "awaiting-load"),
        _KEPT_WAITING: _kept_waiting(log),
        _UNPINNED: _died_unpinned(log),
        _NO_START: _silent_start(log),
        _RELOADING: _reloads(log),
        _GIVEN_UP: _given_up_reading(log),
    }
    return (Sighting(sign, tuple(hit.source for hit in hits), hits[0].value) for sign, hits in found.items() if hits)


def _answers(log: Log) -> list[tuple[Hit, str]]:
    """The lines that a model may have written, each with that part of it."""
    lines = (hit for hit in log[cues()["line"]] if not chat.is_question(hit, log))
    return [(hit, answer) for hit in lines if (answer := noise.answer_in(hit.text))]


def _replies(log: Log) -> Iterator[list[Hit]]:
    """What follows each of ollama's prompts, up to the next one or to a line of a log."""
    for question in log[cues()["question"]]:
        after = log.between(cues()["line"], question.line + 1, question.line + _REPLY)
        if reply := list(takewhile(lambda hit: not says(">>>|level=|Error", hit.text), after)):
            yield reply


def _garbage(log: Log, written: list[tuple[Hit, str]]) -> list[Hit]:
    answers = [hit for hit, answer in written if noise.is_noise(answer) or noise.is_jumble(answer)]
    answers += (reply[0] for reply in _replies(log) if noise.is_fixated(hit.text for hit in reply))
    # An answer that ends the paste may share its line with the prompt.
    answers += (hit for hit in log.ending if noise.is_noise(hit.text))
    # People write these too, so they count only right after an engine's own lines.
    started = (*log[cues()["launch"]], *log[cues()["loading"]])
    answers += (hit for hit in log[cues()["short-noise"]] if any(0 < hit.line - at.line <= _REPLY for at in started))
    shown = (hit for hit in (*log[cues()["noise"]], *answers) if not harmless.is_excused(hit, log))
    listed = _in_a_vocabulary(log[cues()["noise"]])
    unlisted = (hit for hit in shown if hit not in listed)
    return [hit for hit in unlisted if not log.between(cues()["banner"], hit.line - _BANNER, hit.line)]


def _in_a_vocabulary(hits: Sequence[Hit]) -> list[Hit]:
    """The unused tokens, if they start as a vocabulary lists them: one on each line, counting up."""
    unused = [hit for hit in hits if hit.text.startswith("<unused")]
    return unused if [hit.text for hit in unused[:2]] == ["<unused0>", "<unused1>"] else []


def _loop(log: Log, written: list[tuple[Hit, str]]) -> list[Hit]:
    loops = [hit for hit, answer in written if noise.is_loop(answer)]
    # Programs repeat their warnings too, but those name things.
    for answer, same in groupby(written, key=lambda each: each[1]):
        hits = [hit for hit, _ in same]
        close = len(hits) >= _LOOP and hits[_LOOP - 1].line - hits[0].line < 2 * _LOOP
        if close and len(answer) >= _SENTENCE and answer[-2].isalpha() and not says(_OF_A_PROGRAM, answer):
            loops.append(hits[0])
    return [hit for hit in loops if not harmless.is_excused(hit, log)]


def _stops_at(log: Log, cue: str) -> list[Hit]:
    return [hit for hit in log.ending[-1:] if says(cues()[cue], hit.text)]


def _hang(log: Log) -> list[Hit]:
    collective = sorted((*log[cues()["collective"]], *log[cues()["waiting"]]))
    if not (collective and log.ending):
        return []
    finished = max((hit.line for hit in log[harmless.FINISHED]), default=0)
    # vLLM warns of a hang while it compiles, and then starts.
    said = prose.stated(log[cues()["stuck"]])
    stuck = [hit for hit in said if hit.line > finished or not says("broadcast block", hit.text)]
    waiting = rf"%\||{cues()['waiting']}"
    last = next((hit for hit in reversed(log.ending) if says(waiting, hit.text)), log.ending[-1])
    stopped = says(rf"\b0%\||{cues()['waiting']}", last.text) and not says("COMPLETE", last.text)
    if stuck or (stopped and finished < collective[-1].line):
        return [collective[-1], *stuck[:1], last]
    return []


def _died_unpinned(log: Log) -> list[Hit]:
    refused = [hit for hit in log[cues()["unpinned"]][-1:] if harmless.is_last_word(hit, log)]
    died = [hit for hit in log.ending if says(cues()["died"], hit.text)]
    return [*refused, died[0]] if refused and died else []


def _kept_waiting(log: Log) -> list[Hit]:
    """Every start waits a little, so it takes the same line again, and nothing after it."""
    waits = [hit for hit in log.ending if says(cues()["awaiting-engine"], hit.text)]
    return waits if len(waits) > 1 else []


def _silent_end(log: Log) -> list[Hit]:
    """The shell's prompt comes back in the middle of a load."""
    return [] if log[harmless.FINISHED] else _ends_after(log, f"{cues()['loading']}|{cues()['loading-by-name']}")


def _ends_after(log: Log, step: str) -> list[Hit]:
    """The last lines, if they are that step and the shell's prompt, with no Ctrl+C between them."""
    if len(log.ending) < 2:
        return []
    before, last = (hit.text for hit in log.ending)
    ended = says(step, before) and says(f"{cues()['prompt']}|{cues()['paused']}", last) and "^C" not in before + last
    return list(log.ending) if ended and not _is_an_excerpt(log) else []


def _is_an_excerpt(log: Log) -> bool:
    """The last command only printed a log, so the prompt says nothing of the engine."""
    shown, launches = log[cues()["shows-a-log"]], log[cues()["launch"]]
    return bool(shown) and not (launches and launches[-1].line >= shown[-1].line)


def _silent_start(log: Log) -> list[Hit]:
    """On Windows, a command is followed by no more than its first lines, or by the prompt again."""
    if not (log.ending and log[cues()["windows-build"]]) or log[cues()["loading"]] or log[harmless.FINISHED]:
        return []
    launches, last = log[cues()["launch"]], log.ending[-1]
    starting = f"{cues()['starting']}|{cues()['features']}"
    if says(cues()["prompt"], last.text):
        before = log.ending[0]
        return list(log.ending) if says(f"{starting}|{cues()['launch']}", before.text) else []
    return [launches[-1], last] if launches and says(starting, last.text) else []


def _reloads(log: Log) -> list[Hit]:
    """Three starts in less time than an idle model is kept, unless each is of another model or run."""
    timed = []
    for hit in log[cues()["model-started"]]:
        with suppress(ValueError):
            timed.append((datetime.fromisoformat(hit.value), hit))
    loads: list[tuple[datetime, Hit]] = []
    for time, hit in sorted(timed):
        if not loads or (time - loads[-1][0]).total_seconds() > _ONE_START:
            loads.append((time, hit))
    restarts = starts.restarts(log)
    for (begun, first), (_, second), (ended, third) in zip(loads, loads[1:], loads[2:], strict=False):
        hits = [first, second, third]
        files = {file.value for hit in hits for file in log.between(cues()["model-file"], 0, hit.line)[-1:]}
        restarted = any(first.line < line < third.line for line in restarts)
        if (ended - begun).total_seconds() < _KEPT_ALIVE and len(files) < len(hits) and not restarted:
            return hits
    return []


def _given_up_reading(log: Log) -> list[Hit]:
    for end in reversed(log[cues()["given-up"]]):
        reading = log.between(cues()["reading-prompt"], end.line - _LAST_BATCH, end.line)
        if reading and not log.between(cues()["prompt-read"], reading[-1].line, end.line):
            return [reading[-1], end]
    return []
