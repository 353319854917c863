"""Which known messages a line reads like, by the words that it shares with their examples. Rare words count most."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import islice, pairwise

from msgspec import Struct

from doctor.evidence.log.tables import tables
from doctor.evidence.signs import Message, Sign

# Folders, loggers' fields, format strings' blanks and programs' names hold the same words whatever went wrong.
_BESIDE_THE_POINT = re.compile(
    r"(?<![^\s'\"`=:(])[^\s'\"`=:(]*[/\\](?=\w)|\.(?:py|go):\d+|\b\w+\.cc:\d+\]"
    r"|\b(?:time|level|source)=\S+|%[-\d.]*[lz]*[a-z]|\{\w*\}|\bllama[-.\x20](?:server|runner|cli|cpp)\b"
)
# A system's or a GPU library's status, where no argument of the command line follows.
_EINVAL = re.compile(r"invalid argument\b(?!:\W*\w|\(s\)|,\x20expect|\x20['\"`]?[-\w])", re.I)
_PATTERN_SYNTAX = re.compile(r"\\x\w\w|\\\w|\{[\d,]*\}|\[[^]]*\]|<\w+>|\(\?-?i?:")
_CODE = r"0x\w+|(?<![\w.:/-])-?\d{1,10}(?![\w:/-]|\.\d)"
_WORD = re.compile(rf"{_CODE}|[A-Z]{{2,}}(?![a-z])|[A-Za-z][a-z]+")
_ENDING = re.compile(r"(?<=...)(?:ation|ing|ure|ed|es|s|e)$")
_FILLER = re.compile(
    r"an|the|to|of|in|is|are|was|be|been|for|on|at|by|with|and|but|or|it|this|that|as|from|your?|please"
    r"|msg|err|errors?|info|warn|warning|debug|host|runtime|exception|exit|exited|status|code|signal"
)
_STEM = 7  # letters
_NEAREST = 50
_IN_PATTERN = 2
"""How much more a word counts for standing in the pattern, and so being what makes the message that sign."""
_PAIR = 0.5
"""What two words in a row count, beside each of them."""
_STRANGE = 3.0
"""The weight of a word that no example has."""


class Example(Struct, frozen=True):
    sign: Sign
    message: Message
    terms: dict[str, int]


class _Index(Struct, frozen=True):
    examples: Sequence[Example]
    holders: dict[str, list[int]]
    """For each term, the numbers of the examples that have it."""
    weights: dict[str, float]
    lengths: list[float]


def nearest(line: str) -> list[tuple[Example, float]]:
    """The likest examples first, each with the cosine between its terms and the line's."""
    index, terms = _index(), _terms(line)
    length = math.hypot(*(index.weights.get(term, _STRANGE if term.isalpha() else 0) for term in terms))
    scores: dict[int, float] = defaultdict(float)
    for term in terms:
        for number in index.holders.get(term, ()):
            shared = index.weights[term] ** 2 * index.examples[number].terms[term]
            scores[number] += shared / (length * index.lengths[number])
    ranked = ((index.examples[number], scores[number]) for number in sorted(scores, key=lambda each: -scores[each]))
    return list(islice((each for each in ranked if _is_enough(each[0], set(terms))), _NEAREST))


def _is_enough(example: Example, terms: set[str]) -> bool:
    """One word in common is chance, and a message that is known by its status means nothing with another."""
    codes = {term for term in example.terms if " " not in term and not term.isalpha()}
    # A line of two words scores high with anything that has them, so they must also be in the same order.
    least = 2 if sum(map(str.isalpha, terms)) > 2 else 3
    return len(terms & example.terms.keys()) >= least and (not codes or bool(codes & terms))


def examples() -> list[Example]:
    signs = (sign for sign in (*tables().sign, *tables().wording) if sign.votes and not sign.vague)
    return [Example(sign, message, _counted(message)) for sign in signs for message in sign.messages]


def _counted(message: Message) -> dict[str, int]:
    shown = _terms(message.example)
    # A number is a size or an address, unless the pattern asks for it.
    counts = Counter(term for term in shown if term.replace(" ", "").isalpha())
    for term in _terms(_PATTERN_SYNTAX.sub(" ", message.pattern)):
        if term.isalpha() or term in shown:
            counts[term] += _IN_PATTERN
    return counts


def _terms(text: str) -> list[str]:
    """The stems of its words, and each two in a row."""
    words = _WORD.findall(_BESIDE_THE_POINT.sub(" ", _EINVAL.sub("EINVAL", text)))
    stems = [stem for word in words if (stem := _stem(word.lower()))]
    return list(dict.fromkeys((*stems, *map(" ".join, pairwise(stems)))))


def _stem(word: str) -> str:
    if _FILLER.fullmatch(word):
        return ""
    return _ENDING.sub("", word)[:_STEM] if word.isalpha() else word


@cache
def _index() -> _Index:
    known = examples()
    holders = defaultdict(list)
    for number, example in enumerate(known):
        for term in example.terms:
            holders[term].append(number)
    weights = {term: math.log(len(known) / len(each)) * (_PAIR if " " in term else 1) for term, each in holders.items()}
    lengths = [math.hypot(*(weights[term] * count for term, count in example.terms.items())) for example in known]
    return _Index(known, dict(holders), weights, lengths)
