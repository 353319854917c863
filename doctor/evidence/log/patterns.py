"""The patterns that describe lines, and the search for many of them at once. RE2 keeps it linear on any input.

Patterns ignore case. A space stands for any run of spaces and line breaks, since pasted text wraps,
and a literal one is `\\x20`. `<BOL>` is the start of a line after any prefix, and `<EOL>` is its end.
`<STATUS>` is what a shell, a launcher or systemd prints before an exit status.
"""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import Any

import re2

# Markdown's quotes, a compose service, the journal, a timestamp, and any tag in brackets.
_PREFIX = (
    r"(?:[>`\x20\t]|[\w.-]+\x20+\||\w+\x20+\d+\x20[\d:]+\x20|[\w.-]+\x20[\w.@-]+(?:\[\d+\])?:\x20|\d[\d:.TZ+-]+\x20"
    r"|std(?:out|err)\x20F\x20|\[[^\]\n]*\])*"
)
_STATUS = r"(?:exit(?:ed)?[\s_]*(?:with\s*)?(?:code|status)|return[\s_]?code|exited,\s*status)[\s:='\x22(]*"
# How far they reach: not at all; to the end of a word; over a line's prefix; to the end of a line.
_WILDCARDS = ("", r"\\[Sw][^ ]*[*+]", "<BOL>", r"\.\*|\[\^[^]]*\][*+]")
_TELLING = 6  # characters of a stretch


@lru_cache(maxsize=1 << 15)
def says(pattern: str, text: str) -> bool:
    """A long log repeats its lines, and those of a thread are weighed once for each post, so answers are kept."""
    return compiled(pattern).search(text.encode(errors="replace")) is not None


def literal(words: str) -> str:
    """A pattern for plain words, such as a feed's."""
    return re.sub(rb"[^\w ]", lambda byte: rb"\x%02x" % byte[0][0], words.encode(errors="replace")).decode()


@cache
def compiled(pattern: str) -> Any:
    return re2.compile(_source(pattern), _options(1 << 19))


@cache
def sieve(patterns: tuple[str, ...]) -> Callable[[bytes], Iterator[str]]:
    """A function that gives every pattern which occurs in some text, and perhaps a few more.

    It starts the search and returns at once; reading its result waits for the search.

    In one automaton, each open wildcard doubles the number of states, and a log full of errors then keeps it from
    ever settling. So each alternative is cut to its two longest stretches without `.*`, which must both occur, and
    there is an automaton for each reach of the wildcards that remain.
    """
    # The plain ones are by far the most. An automaton that outgrows its memory starts anew, and is 200 times slower.
    automata = [re2.Set.SearchSet(_options(megabytes << 20)) for megabytes in (96, 24, 24, 24)]
    owners: list[dict[int, tuple[str, int | None]]] = [{} for _ in automata]
    for pattern in patterns:
        for alternative in alternatives(pattern):
            longest, *others = sorted(_split(alternative.replace(".*?", ".*"), ".*"), key=len, reverse=True)
            plain = (each for each in others if len(each) >= _TELLING and not _reach(each))
            second = next((automata[0].Add(_source(each)) for each in plain), None)
            owners[_reach(longest)][automata[_reach(longest)].Add(_source(longest))] = pattern, second
    for automaton in automata:
        automaton.Compile()
    # RE2 lets go of Python's lock while it searches.
    pool = ThreadPoolExecutor(len(automata))

    def candidates(data: bytes) -> Iterator[str]:
        matches = pool.map(lambda automaton: automaton.Match(data) or [], automata)
        return _owning(owners, matches)

    return candidates


def _owning(owners: list[dict[int, tuple[str, int | None]]], matches: Iterator[list[int]]) -> Iterator[str]:
    found = list(matches)
    seconds = {None, *found[0]}
    for names, indices in zip(owners, found, strict=True):
        yield from (pattern for pattern, second in filter(None, map(names.get, indices)) if second in seconds)


def _reach(stretch: str) -> int:
    return max(kind for kind, wildcard in enumerate(_WILDCARDS) if re.search(wildcard, stretch))


def alternatives(pattern: str) -> list[str]:
    return _split(pattern, "|")


def _split(pattern: str, separator: str) -> list[str]:
    """Split outside brackets."""
    parts, depth = [""], 0
    for token in re.findall(r"\\.|\[(?:\\.|[^]\\])+\]|\.\*|.", pattern):
        depth += (token == "(") - (token == ")")
        if token == separator and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _options(memory: int) -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    options.log_errors = False
    options.max_mem = memory
    return options


def _source(pattern: str) -> bytes:
    expanded = pattern.replace(" ", r"[\s>]*").replace("<BOL>", rf"(?:^|\r){_PREFIX}")
    expanded = expanded.replace("<STATUS>", _STATUS)
    return ("(?m)" + expanded.replace("<EOL>", r"[`\x20\t]*(?:\r|$)")).encode()
