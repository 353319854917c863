"""Whether a model's answer is noise or a loop, by its shape alone."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import groupby

_UNIT_AGAIN = re.compile(r"(\S.{0,11}?)\1{11,}")
_SPECIAL_AGAIN = re.compile(r"((?:<|\\u003c)[^\s/<>]{6,30}?(?:>|\\u003e))\1{5,}")
_PHRASE_AGAIN = re.compile(r"\b((?:[^\W\d_]+,? ){5,30}?)\1\1")
_WORD_AGAIN = re.compile(r"\b([a-z]{2,12})(?: \1\b){3}")
_LONG_WORD_AGAIN = re.compile(r"\b(?!False\b)([A-Za-z][a-z]\w{3,24})(?: \1\b){4}")
_STUTTER = re.compile(r"\b([^\W\d_A-Z]{7,20})(?: \1\b){2}")
_GLUED = re.compile(r"[a-z]{2}[A-Z][a-z]|[a-z]{3}[A-Z]{2}|[A-Za-z]{20}")
_SMALL_WORDS = re.compile(
    r"(?i)the|an?|and|or|of|to|i[nst]?|for|on|with|that|this|you|not|are|be|d[aeio][rns]?|l[ae]|e[lnt]|und?|que|yang"
)
_RULE = "-=_*~+|. ─━═"
_LEAST_WORDS = 12
# Rules, progress bars, hex dumps and masked secrets repeat too.
_OF_A_WORD = re.compile(r"[^\W\d_a-fxA-FX]|[?▅⁇]")
_DIGIT_AGAIN = re.compile(r"(?<![\d.=-])([1-9])\1{39}|(?<![\w.])(?!10)[1-9]{1,3}0{56}")  # not a power of the base
# A power of the base, or one less in binary, in a sentence that goes on: a model that sticks does not come to a stop.
_ROUND_NUMBER = re.compile(r"(?<=[a-z:=] )(?:10+|1+)(?=[.,](?!\d))")
_MARK = re.compile(r"<[|｜][^|｜<>\s]{1,30}[|｜]>")  # noqa: RUF001
# Most vocabularies start with ASCII from `!` on, and a model that computes nothing picks among its first tokens.
_FIRST_TOKENS = re.compile(r"[!-O]{20,}")
_FEW_FIRST_TOKENS = re.compile(r"[!-O]{10,}$")
_LEAST_RUN = 24
_LONG_RUN = 48
_LEAST_SYMBOLS = 7
_MOST_SYMBOLS = 22  # of ASCII's 32

_ANSWER_FIELD = re.compile(
    r"""(?:["'](?:content|response|text|generated_text)["']|\bOutput|Generated text): ?["']?(.*?)(?:["'][,}]|$)"""
)
# A label, an assignment, a path, a call, flags, a list or a table: what programs print, and models seldom do.
_PRINTED = re.compile(r"[\w\])]: |\w ?= ?\S|::|[/\\][\w.-]+[/\\]|\w\(|(?:^| )--?[a-zA-Z]|\", \"|', '|\|.*\||\d:\d\d")
_LOGGED = re.compile(r"\d:\d\d|\w ?= ?\S|^\W*\w+_\w+:|[/\\][\w.-]+[/\\]|\", \"|', '")
_STRUCTURED = re.compile(r"""\d:\d\d|["']: ?["'\[{\d]|\\[nsdw]|[;{]$""")
_NESTING = 8
_LEAST_TURNS = 8
_MOST_COLUMNS = 16
_NUMBERS = re.compile(r"[\d\s.,\[\]-]+")
_REDRAWN = re.compile(r"\r|[⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏] ")
_MARK_AGAIN = re.compile(r"([;:；，。、])(?:\s+\1){7}")  # noqa: RUF001
# A banner in code comes after a fence or a sentence.
_OPENS_STUCK = re.compile(r"\S{0,3}([#@!?])\1{47}")
_BANNER = re.compile(r"#+\n# \w")
_NO_NUMBER = re.compile(r"(?<![\w.,])0{12}")
_PREFIX = re.compile(r"^(?:\w+ +\d+ [\d:]+ \S+ \S+: |[>\s]+)")
_EAST_ASIAN = {"CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "FULLWIDTH"}
_LEAST_LETTERS = 50
_LEAST_RETURNS = 10
_SHORTEST_SENTENCE = 5  # words
_LEAST_SENTENCES = 4
_STEM = 4  # letters
_LONGEST = 600  # characters; the start of a line is enough, and the patterns above backtrack


def answer_in(line: str) -> str:
    """The part of a line that a model may have written. Empty for a program's own line."""
    if field := _ANSWER_FIELD.search(line):
        return field[1].replace("\\n", " ")[:_LONGEST]
    text = _MARK.sub(" ", _PREFIX.sub("", _last_drawn(line))[:_LONGEST]).strip()
    if (run := _FIRST_TOKENS.search(text)) and len(run[0]) >= _LONG_RUN and is_noise(run[0]):
        # Its symbols would pass for a program's.
        return run[0]
    if not _PRINTED.search(text) or _is_symbol_soup(text) or _is_torn(text):
        return text
    # Garbage has brackets and colons too.
    return text if not _LOGGED.search(text) and (_mixes_scripts(text) or _LONG_WORD_AGAIN.search(text)) else ""


def _last_drawn(line: str) -> str:
    """A progress display draws its line again and again. In a paste, only its spinner shows where."""
    return _REDRAWN.split(line.rstrip("\r"))[-1]


def is_noise(line: str) -> bool:
    """One token again and again, or a jumble of symbols or scripts."""
    line = _ROUND_NUMBER.sub("1", line.strip())
    last = line.rpartition(" ")[2]
    if _FIRST_TOKENS.fullmatch(last) and len({each for each in last if not each.isalnum()}) >= _LEAST_SYMBOLS:
        return True
    if _is_symbol_salad(last) or _DIGIT_AGAIN.search(line) or _LONG_WORD_AGAIN.search(line):
        return True
    runs = (run for run in _UNIT_AGAIN.finditer(line) if len(run[0]) >= max(_LEAST_RUN, len(line) / 2))
    return any(_OF_A_WORD.search(run[1]) for run in runs) or bool(_WORD_AGAIN.search(line))


def is_broken_answer(answer: str) -> bool:
    """For text that is known to be a model's, where any symbol may be the one that it sticks on, but for a rule's."""
    lines = answer[:_LONGEST].strip()
    if _is_a_matrix(lines):
        return False
    answer = _ROUND_NUMBER.sub("1", lines).replace("\n", " ")
    runs = (*_UNIT_AGAIN.finditer(answer), *_SPECIAL_AGAIN.finditer(answer))
    stuck = any(len(run[0]) > 0.7 * len(answer) and run[1].strip(_RULE) for run in runs)
    undecoded = answer.count("\ufffd") >= _LEAST_SYMBOLS
    zeros = bool(_NO_NUMBER.search(answer)) and sum(map(str.isalpha, answer)) < _STEM and len(answer.split()) > _STEM
    stuck = stuck or bool(_MARK_AGAIN.search(answer) or (_OPENS_STUCK.match(answer) and not _BANNER.match(lines)))
    wordless = _has_no_grammar(answer) or _is_scraps(lines)
    return stuck or undecoded or zeros or wordless or is_noise(answer) or is_jumble(lines)


def is_jumble(answer: str) -> bool:
    """Tokens that are glued to others, scripts in turn, or a sentence that sticks on a word."""
    # A list of translations has a script on each line.
    if any(map(_mixes_scripts, answer.split("\n"))):
        return True
    answer = answer.replace("\n", " ")
    if _STUTTER.search(answer) and len(set(re.findall(r"[^\W\d_]{2,}", answer))) >= _LEAST_WORDS:
        return True
    if _is_word_salad(answer) or _is_symbol_soup(answer) or _is_torn(answer):
        return True
    words = re.findall(r"[^\W\d_]+", answer.lower())
    glued = any(re.search(r"(\w{3,12})\1", word) and _OF_A_WORD.search(word) for word in words)
    return glued and _sameness("".join(words)) > 0.25


def is_loop(answer: str) -> bool:
    """A phrase that fills the line."""
    letters = "".join(each for each in answer.lower() if each.isalpha())
    return not re.search(r"\d", answer) and bool(_OF_A_WORD.search(letters)) and _sameness(letters) > 0.7


def repeats_a_sentence(answer: str) -> bool:
    """Or a phrase, in a sentence that never ends. A refrain repeats whole lines."""
    unsung = " ".join(line for line, _ in groupby(each.strip(" ,") for each in answer.split("\n")))
    if _PHRASE_AGAIN.search(f"{unsung[-_LONGEST:]} "):
        return True
    parts = re.split(r"(?<=[.!?])\s+", answer.replace("\n", " "))
    sentences = (each for each in parts if len(each.split()) >= _SHORTEST_SENTENCE)
    return any(len(list(same)) >= _LEAST_SENTENCES for _, same in groupby(sentences))


def is_fixated(lines: Iterable[str]) -> bool:
    """A whole answer in which one word, and no small one, keeps coming back."""
    answer = " ".join(_PREFIX.sub("", line)[:_LONGEST] for line in lines)
    words = re.findall(r"[^\W\d_]+", answer.lower())
    most = Counter(word for word in words if len(word) >= _STEM).most_common(1)
    return bool(most) and most[0][1] >= max(_LEAST_RETURNS, len(words) / 7) and not re.search(r"\d|```", answer)


def _is_symbol_salad(word: str) -> bool:
    """Too short to tell by its length, and so told by how many symbols it has. A table has them in order."""
    run = _FEW_FIRST_TOKENS.search(word)
    symbols = [each for each in run[0] if not each.isalnum()] if run else []
    return len(set(symbols)) > _LEAST_SYMBOLS and symbols[1:8] != sorted(symbols[1:8])


def _scripts(text: str) -> list[str]:
    """In the order of their turns."""
    names = (unicodedata.name(each, "").partition(" ")[0] for each in text if each.isalpha())
    return [script for script, _ in groupby("CJK" if name in _EAST_ASIAN else name for name in names)]


def _mixes_scripts(text: str) -> bool:
    """Three in turn, or two alphabets within words. Chinese and Korean take in Latin words without a space."""
    if text.isascii():
        return False
    turns = _scripts(text)
    if len(set(turns)) >= 3 and len(turns) >= 7:
        return True
    words = (set(_scripts(word)) for word in re.findall(r"[^\W\d_]{6,}", text))
    return sum("LATIN" in word and bool(word & {"CYRILLIC", "ARABIC", "DEVANAGARI"}) for word in words) >= 2


def _is_torn(text: str) -> bool:
    """Two scripts in many turns, among stray brackets of every kind. Code and JSON that were cut off only open them."""
    if text.isascii() or _STRUCTURED.search(text):
        return False
    brackets = re.sub(r"[^][(){}]", "", text)
    for _ in range(_NESTING):
        brackets = re.sub(r"\(\)|\[\]|\{\}", "", brackets)
    every_kind = all(set(pair) & set(brackets) for pair in ("()", "[]", "{}"))
    return every_kind and bool(re.search(r"[])}][\[({]", brackets)) and len(_scripts(text)) >= _LEAST_TURNS


def _is_word_salad(answer: str) -> bool:
    """Many words run together, and none of the small ones of a sentence. A list of names has commas or capitals."""
    words = answer.split()
    if len(words) < _LEAST_WORDS or re.search(r"[_/]|\d\.\d", answer) or answer.count(",") > len(words) / 4:
        return False
    glued = {word for word in words if word[0].islower() and _GLUED.search(word)}
    return len(glued) >= max(4, len(words) / 8) and _small_share(words) <= 1 / 12


def _has_no_grammar(answer: str) -> bool:
    """Pieces of words at random: capitals anywhere, and hardly a small word of any common language."""
    words = re.findall(r"\b[A-Za-z]+\b", answer)
    if len(words) < 2 * _LEAST_WORDS or re.search(r"[_`*|=]", answer) or answer.count(",") > len(words) / 5:
        return False
    capitals = sum(word[0].isupper() for word in words) / len(words)
    accents = len(re.findall("[\xc0-\u024f]", answer))
    return 0.12 < capitals < 0.7 and accents < 3 and bool(_GLUED.search(answer)) and _small_share(words) <= 1 / 20


def _is_a_matrix(answer: str) -> bool:
    """Rows of numbers, all as long, and shorter than a terminal's lines."""
    columns = [len(line.split()) for line in answer.split("\n") if line]
    return len(columns) > 1 and 1 < min(columns) == max(columns) <= _MOST_COLUMNS and bool(_NUMBERS.fullmatch(answer))


def _is_scraps(answer: str) -> bool:
    """Only the starts of words, some with a capital. A list of symbols has one on each, and verse on each line."""
    words = answer.split()
    # Chords and notes are few, and come back.
    if len(words) < 2 * _LEAST_WORDS or not all(map(str.isalpha, words)) or len(set(words)) < len(words) / 2:
        return False
    capitals = sum(word[0].isupper() for line in answer.split("\n") for word in line.split()[1:]) / len(words)
    return 0.25 < capitals < 0.8 and 1.5 < sum(map(len, words)) / len(words) < 2.8


def _small_share(words: list[str]) -> float:
    return sum(bool(_SMALL_WORDS.fullmatch(word)) for word in words) / len(words)


def _is_symbol_soup(text: str) -> bool:
    """Nearly every symbol of the keyboard, but not as a pattern, a table of them or a list of tokens has them."""
    symbols = [each for each in text if each in string.punctuation]
    listed = re.search(r"\\[sdwp]|\$%&|\", \"|', '|\b(?:re\.|str|chars|symbols)", text, re.I)
    return len(set(symbols)) >= _MOST_SYMBOLS and len(symbols) > len(text) / 2 and not listed


def _sameness(letters: str) -> float:
    """The share of the text that is made of stems which occur four times or more."""
    if len(letters) < _LEAST_LETTERS:
        return 0
    stems = Counter(letters[start : start + _STEM] for start in range(len(letters) - _STEM + 1))
    return sum(count for count in stems.values() if count >= 4) / stems.total()
