"""One pass over a log that finds the lines which each pattern matches, in linear time and constant memory.

A sieve says which patterns may occur in a block, and only those are then searched for.
A pattern that has matched QUOTA times is searched for again only in the last block where it occurs. So the work done
in Python has a bound, however many lines match.
"""

import re
import sys
from bisect import bisect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from doctor.evidence.log.patterns import compiled, sieve
from doctor.evidence.source import Source

QUOTA = 100
_OVERLAP = 2048
_AHEAD = 4  # blocks
_AROUND = 200
"""How much of a long line is kept on each side of a match."""
_LONG_MATCH = 1024
"""A match counts once more for each this many bytes: on one endless line, each would take a whole block."""
_UNWRAPPED_BLOCKS = 64
"""Only what a person copied from a terminal is wrapped, and that is short."""

_TO_FIRST_COLUMN = b"\x1b[1G"
_NOISE = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_RUBBED_OUT = re.compile(rb"[ -~]?\x08")
_SPELLED_NOISE = re.compile(rb"(?:\\u001b|\\x1b|\\033|\^\[|\xe2\x90\x9b|\xef\xbf\xbd)\[[0-9;]{0,32}[mK]")


class Hit(Struct, frozen=True, order=True):
    line: int
    text: str
    """The line, or the lines if the match spans several."""
    groups: tuple[str, ...] = ()
    joined: str = ""
    """The whole of its line, if that was wrapped."""
    before: str = ""
    words: str = ""
    after: str = ""
    """The match, and what stands on each side of it in its line."""

    @property
    def context(self) -> str:
        return self.joined or self.text

    @property
    def lines(self) -> range:
        return range(self.line, self.line + self.text.count("\n") + 1)

    @property
    def value(self) -> str:
        """What the pattern captured, whichever of its alternatives matched."""
        return next((group for group in self.groups if group), "")

    @property
    def number(self) -> int | None:
        return int(self.value) if self.value.isdecimal() and len(self.value) < 10 else None

    @property
    def source(self) -> Source:
        return Source("log", self.text, self.line)


class Log(Struct, frozen=True):
    hits: dict[str, list[Hit]]
    """By pattern, in the order of the log."""
    ending: tuple[Hit, ...]
    """Its last lines that are not blank."""

    def __getitem__(self, pattern: str) -> list[Hit]:
        return self.hits.get(pattern, [])

    def found(self, patterns: Iterable[str]) -> list[str]:
        return [pattern for pattern in patterns if pattern in self.hits]

    def first(self, pattern: str) -> Hit | None:
        return next(iter(self[pattern]), None)

    def last(self, pattern: str) -> Hit | None:
        return next(reversed(self[pattern]), None)

    def part(self, start: int, end: int | None) -> "Log":
        """The lines from `start` up to `end`, or to the last."""
        parts = {pattern: self.between(pattern, start, end - 1 if end else sys.maxsize) for pattern in self.hits}
        return Log({pattern: hits for pattern, hits in parts.items() if hits}, () if end else self.ending)

    def between(self, pattern: str, first: int, last: int) -> list[Hit]:
        """The matches that start in these lines."""
        hits, line = self[pattern], attrgetter("line")
        return hits[bisect(hits, first - 1, key=line) : bisect(hits, last, key=line)]


class _Block(Struct, frozen=True):
    data: bytes
    line: int
    """The number in the log of its first line."""
    final: bool
    whole_start: bool
    starts: list[int] = []
    """Where each of the log's lines starts, if wrapped ones were joined."""
    wrapped: bool = False
    """It is beyond reasonable doubt that they were wrapped."""


def scan(pieces: Iterable[str], quotas: Mapping[str, int]) -> Log:
    """`quotas` gives the patterns, each with the number of matches to keep from either end of the log."""
    left = dict(quotas)
    found: dict[str, dict[tuple[object, ...], Hit]] = {}
    last_seen: dict[str, _Block] = {}

    def keep(pattern: str, block: _Block, matches: Iterable[Any]) -> None:
        for hit in _hits(block, matches):
            found.setdefault(pattern, {}).setdefault((hit.line, hit.groups), hit)

    ending: tuple[Hit, ...] = ()
    for block, view, candidates in _sieved(pieces, tuple(quotas)):
        for pattern in set(candidates):
            if left[pattern]:
                matches = list(islice(compiled(pattern).finditer(view.data), left[pattern]))
                spent = sum(1 + (match.end() - match.start()) // _LONG_MATCH for match in matches)
                left[pattern] = max(0, left[pattern] - spent)
                keep(pattern, view, matches)
            if not left[pattern]:
                last_seen[pattern] = block
        if block.final:
            ending = _ending(block)
    for pattern, block in last_seen.items():
        # A block is small, but can still hold thousands of matches of a short pattern.
        matches = list(islice(compiled(pattern).finditer(block.data), 2000))
        keep(pattern, block, matches[-quotas[pattern] :])
    return Log({pattern: _whole(list(hits.values())) for pattern, hits in found.items()}, ending)


def _sieved(pieces: Iterable[str], patterns: tuple[str, ...]) -> Iterator[tuple[_Block, _Block, Iterator[str]]]:
    """Each view of each block, with the patterns that may occur in it. The next ones are sieved meanwhile."""
    candidates = sieve(patterns)
    started: deque[tuple[_Block, _Block, Iterator[str]]] = deque()
    for count, block in enumerate(_blocks(pieces)):
        for view in _views(block) if count < _UNWRAPPED_BLOCKS else (block,):
            started.append((block, view, candidates(view.data)))
            if len(started) > _AHEAD:
                yield started.popleft()
    yield from started


def _whole(hits: list[Hit]) -> list[Hit]:
    """In order, and without those that are only the end of a match which was wrapped."""
    continued = {line for hit in hits if hit.joined for line in hit.lines[1:]}
    return sorted((hit for hit in hits if hit.joined or hit.line not in continued), key=lambda hit: hit.line)


def _blocks(pieces: Iterable[str]) -> Iterator[_Block]:
    """Blocks overlap, so that a match which one of them cuts is whole in the next."""
    data, line, whole_start = b"", 1, True
    line_end = None
    for piece in pieces:
        # A lone CR redraws a progress bar, unless the log has no other line ends.
        line_end = line_end or ("\n" if "\n" in piece or "\r" not in piece else "\r")
        if len(data) > 4 * _OVERLAP:
            breaks = data.count(b"\n")
            yield _Block(data, line, False, whole_start)
            cut = data.rfind(b"\n", -2 * _OVERLAP, -_OVERLAP) + 1
            whole_start = cut > 0
            data = data[cut or -_OVERLAP :]
            line += breaks - data.count(b"\n")
        data = _clean(data + (piece if "\n" in piece else piece.replace(line_end, "\n")).encode(errors="replace"))
    yield _Block(data, line, True, whole_start)


def _clean(data: bytes) -> bytes:
    data = data.replace(b"\0", b"").replace(_TO_FIRST_COLUMN, b"\r").replace(b"\r\n", b"\n")
    if not data.isascii():
        data = data.replace(b"\xc2\xa0", b" ").replace(b"\xef\xbb\xbf", b"").replace(b"\xe2\x80\x8b", b"")
    data = _NOISE.sub(b"", data)
    if b"\b" in data:
        data = _RUBBED_OUT.sub(b"", data)
    return _SPELLED_NOISE.sub(b"", data) if b"[0m" in data else data


def _views(block: _Block) -> tuple[_Block, ...]:
    """The block as it is, and with its lines joined again if they look wrapped. The more credible one comes first."""
    texts = [line.lstrip(b"> ") if line.startswith(b">") else line for line in block.data.split(b"\n")]
    # The rows of nvidia-smi's table are all of one width.
    lengths = [0 if text.startswith((b"|", b"+-")) else len(text) for text in texts]
    width = max(lengths)
    if not 30 <= width <= 240:
        return (block,)
    data, starts = bytearray(texts[0]), [0]
    for previous, length, text in zip(lengths, lengths[1:], texts[1:], strict=False):
        if not (previous and length) or width - previous > len(text.partition(b" ")[0]):
            data += b"\n"
        elif previous < width:
            data += b" "
        starts.append(len(data))
        data += text
    joins = len(texts) - 1 - data.count(b"\n")
    wrapped = width in (80, 120) or (joins > 1 and 60 <= width <= 80) or (width <= 132 and lengths.count(width) > 4)
    view = replace(block, data=bytes(data), starts=starts, wrapped=wrapped)
    return (view, block) if wrapped else (block, view)


def _hits(block: _Block, matches: Iterable[Any]) -> Iterator[Hit]:
    data, index, counted = block.data, 0, 0
    for match in matches:
        start, end = match.span()
        cut_short = end == len(data) and not block.final and end - start < _OVERLAP
        if cut_short or (start == 0 and not block.whole_start):
            continue
        start += len(match[0]) - len(match[0].lstrip())
        end = max(start, end - len(match[0]) + len(match[0].rstrip()))
        parts = _around(data, start, end)
        if block.starts:
            index = bisect(block.starts, start) - 1
            bounds = [*block.starts[index : bisect(block.starts, end - 1) + 1], len(data)]
            bounds = bounds[: bisect(bounds, end - 1) + 1]
            text = b"\n".join(data[left:right].rstrip() for left, right in pairwise(bounds[:8]))
        else:
            index += data.count(b"\n", counted, start)
            counted = start
            text = b"".join(parts)
        groups = tuple((group or b"")[: 2 * _OVERLAP].decode(errors="replace") for group in match.groups())
        before, words, after = (part.decode(errors="replace") for part in parts)
        joined = before + words + after if block.wrapped else ""
        yield Hit(block.line + index, text.decode(errors="replace"), groups, joined, before, words, after)


def _around(data: bytes, start: int, end: int) -> tuple[bytes, bytes, bytes]:
    before = data[max(0, start - _AROUND) : start].rpartition(b"\n")[2].rpartition(b"\r")[2]
    after = data[end : end + _AROUND].partition(b"\n")[0].partition(b"\r")[0]
    if end - start > 4 * _AROUND:
        return before, data[start : start + 2 * _AROUND] + b" ... " + data[end - 2 * _AROUND : end], after
    return before, data[start:end], after


def _ending(block: _Block) -> tuple[Hit, ...]:
    lines = enumerate(block.data.split(b"\n"), block.line)
    filled = [(number, line) for number, line in lines if line.strip(b"`>~ \t\r")]
    return tuple(Hit(number, line[-2 * _AROUND :].decode(errors="replace")) for number, line in filled[-2:])
