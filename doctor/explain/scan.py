"""One pass over a log that finds the lines which each pattern matches, in linear time and constant memory.

All patterns run as one RE2 automaton, which says which of them occur in a block; only those are then searched for.
A pattern that has matched QUOTA times is searched for again only in the last block where it occurs. So the work done
in Python has a bound, however many lines match.

Patterns are RE2's, and ignore case. A space stands for any run of spaces and line breaks, since pasted text wraps,
and a literal one is `\\x20`. `<BOL>` is the start of a line after any prefix, and `<EOL>` is its end.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

import re2
from msgspec import Struct

QUOTA = 100
_OVERLAP = 2048
_AROUND = 200
"""How much of a long line is kept on each side of a match."""
_UNWRAPPED_BLOCKS = 64
"""Only what a person copied from a terminal is wrapped, and that is short."""

# Markdown's quotes, a compose service, the journal, a timestamp, and any tag in brackets.
_PREFIX = (
    r"(?:[>`\x20\t]|[\w.-]+\x20+\||\w+\x20+\d+\x20[\d:]+\x20|[\w.-]+\x20[\w.@-]+(?:\[\d+\])?:\x20|\d[\d:.TZ+-]+\x20"
    r"|std(?:out|err)\x20F\x20|\[[^\]\n]*\])*"
)
_NOISE = re.compile(rb"\x1b\[[0-9;?]{0,32}[A-Za-z]")
_SPELLED_NOISE = re.compile(rb"(?:\\u001b|\\x1b|\\033|\^\[|\xe2\x90\x9b|\xef\xbf\xbd)\[[0-9;]{0,32}[mK]")


class Hit(Struct, frozen=True, order=True):
    line: int
    text: str
    """The line, or the lines if the match spans several."""
    groups: tuple[str, ...] = ()

    @property
    def value(self) -> str:
        """What the pattern captured, whichever of its alternatives matched."""
        return next((group for group in self.groups if group), "")


class Log(Struct, frozen=True):
    hits: dict[str, list[Hit]]
    """By pattern, in the order of the log."""
    ending: tuple[Hit, ...]
    """Its last lines that are not blank."""

    def __getitem__(self, pattern: str) -> list[Hit]:
        return self.hits.get(pattern, [])


class _Block(Struct, frozen=True):
    data: bytes
    numbers: range | list[int]
    """The number in the log of each of its lines."""
    final: bool
    whole_start: bool


def scan(pieces: Iterable[str], quotas: Mapping[str, int]) -> Log:
    """`quotas` gives the patterns, each with the number of matches to keep from either end of the log."""
    patterns = tuple(quotas)
    sieve = _sieve(patterns)
    left = dict(quotas)
    found: dict[str, dict[tuple[object, ...], Hit]] = {}
    last_seen: dict[str, _Block] = {}

    def keep(pattern: str, block: _Block, matches: Iterable[Any]) -> None:
        for hit in _hits(block, matches):
            found.setdefault(pattern, {}).setdefault((hit.line, hit.groups), hit)

    ending: tuple[Hit, ...] = ()
    for count, block in enumerate(_blocks(pieces)):
        for view in _views(block) if count < _UNWRAPPED_BLOCKS else (block,):
            for index in sieve.Match(view.data) or ():
                pattern = patterns[index]
                if left[pattern]:
                    matches = list(islice(_compiled(pattern).finditer(view.data), left[pattern]))
                    left[pattern] -= len(matches)
                    keep(pattern, view, matches)
                if not left[pattern]:
                    last_seen[pattern] = block
        if block.final:
            ending = _ending(block)
    for pattern, block in last_seen.items():
        # A block is small, but can still hold thousands of matches of a short pattern.
        matches = list(islice(_compiled(pattern).finditer(block.data), 2000))
        keep(pattern, block, matches[-quotas[pattern] :])
    return Log({pattern: sorted(hits.values(), key=lambda hit: hit.line) for pattern, hits in found.items()}, ending)


def says(pattern: str, text: str) -> bool:
    return _compiled(pattern).search(text.encode(errors="replace")) is not None


def literal(words: str) -> str:
    """A pattern for plain words, such as a feed's."""
    return "".join(
        chr(byte) if chr(byte) in " _" or bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in words.encode()
    )


def _options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    options.log_errors = False
    options.max_mem = 48 << 20
    return options


def _source(pattern: str) -> bytes:
    expanded = pattern.replace(" ", r"[\s>]*").replace("<BOL>", rf"(?:^|\r){_PREFIX}")
    return ("(?m)" + expanded.replace("<EOL>", r"[`\x20\t]*(?:\r|$)")).encode()


@cache
def _compiled(pattern: str) -> Any:
    options = _options()
    options.max_mem = 1 << 20
    return re2.compile(_source(pattern), options)


@cache
def _sieve(patterns: tuple[str, ...]) -> Any:
    sieve = re2.Set.SearchSet(_options())
    for pattern in patterns:
        sieve.Add(_source(pattern))
    sieve.Compile()
    return sieve


def _blocks(pieces: Iterable[str]) -> Iterator[_Block]:
    """Blocks overlap, so that a match which one of them cuts is whole in the next."""
    data, line, whole_start = b"", 1, True
    for piece in pieces:
        if len(data) > 4 * _OVERLAP:
            breaks = data.count(b"\n")
            yield _Block(data, range(line, line + breaks + 1), False, whole_start)
            cut = data.rfind(b"\n", -2 * _OVERLAP, -_OVERLAP) + 1
            whole_start = cut > 0
            data = data[cut or -_OVERLAP :]
            line += breaks - data.count(b"\n")
        data = _clean(data + piece.encode(errors="replace"))
    yield _Block(data, range(line, line + data.count(b"\n") + 1), True, whole_start)


def _clean(data: bytes) -> bytes:
    data = data.replace(b"\0", b"").replace(b"\r\n", b"\n")
    if not data.isascii():
        data = data.replace(b"\xc2\xa0", b" ").replace(b"\xef\xbb\xbf", b"").replace(b"\xe2\x80\x8b", b"")
    data = _NOISE.sub(b"", data)
    return _SPELLED_NOISE.sub(b"", data) if b"[0m" in data else data


def _views(block: _Block) -> tuple[_Block, ...]:
    """The block as it is, and with its lines joined again if they look wrapped. The more credible one comes first."""
    lines = block.data.split(b"\n")
    texts = [line.lstrip(b"> ") if line.startswith(b">") else line for line in lines]
    lengths = [0 if text.startswith((b"|", b"+-")) else len(text) for text in texts]
    width = max(lengths)
    if not 30 <= width <= 240:
        return (block,)
    joined: list[list[bytes]] = []
    numbers = []
    for index, text in enumerate(texts):
        room = width - lengths[index - 1] if index and lengths[index - 1] and lengths[index] else width
        if room < width and room <= len(text.partition(b" ")[0]):
            joined[-1].append(b" " + text if room else text)
        else:
            joined.append([text])
            numbers.append(block.numbers[index])
    view = _Block(b"\n".join(map(b"".join, joined)), numbers, block.final, block.whole_start)
    return (block, view) if len(joined) < len(lines) else (block,)


def _hits(block: _Block, matches: Iterable[Any]) -> Iterator[Hit]:
    data, index, counted = block.data, 0, 0
    for match in matches:
        start, end = match.span()
        if (start == 0 and not block.whole_start) or (end == len(data) and not block.final and end - start < _OVERLAP):
            continue
        start += len(match[0]) - len(match[0].lstrip())
        end = max(start, end - len(match[0]) + len(match[0].rstrip()))
        index += data.count(b"\n", counted, start)
        counted = start
        before = data[max(0, start - _AROUND) : start].rpartition(b"\n")[2].rpartition(b"\r")[2]
        after = data[end : end + _AROUND].partition(b"\n")[0].partition(b"\r")[0]
        middle = data[start:end]
        if len(middle) > 4 * _AROUND:
            middle = middle[: 2 * _AROUND] + b" ... " + middle[-2 * _AROUND :]
        groups = tuple((group or b"")[: 2 * _OVERLAP].decode(errors="replace") for group in match.groups())
        yield Hit(block.numbers[index], (before + middle + after).decode(errors="replace"), groups)


def _ending(block: _Block) -> tuple[Hit, ...]:
    lines = zip(block.numbers, block.data.split(b"\n"), strict=True)
    filled = [(number, line) for number, line in lines if line.strip(b"`>~ \t\r")]
    return tuple(Hit(number, line[-2 * _AROUND :].decode(errors="replace")) for number, line in filled[-2:])
