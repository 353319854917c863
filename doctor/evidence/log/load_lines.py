"""The lines of one load of a model, and the sizes that they give."""

import re
import sys
from collections.abc import Iterable, Sequence

from doctor.evidence.known import Fact
from doctor.evidence.log.scan import Hit, Log

SIZE = r"\d{1,9}(?:\.\d{1,9})? [KMG]?i?B"
ONE_LIST = 24  # lines
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


class Load:
    """The lines of one load, around the one that counts its layers."""

    def __init__(self, log: Log, anchor: Hit | None, anchors: Sequence[Hit]) -> None:
        self.log = log
        self.anchor = anchor
        self._line = anchor.line if anchor else 0
        self._start = max((hit.line for hit in anchors if hit.line < self._line), default=0)
        self._end = min((hit.line for hit in anchors if hit.line > self._line), default=None)

    def before(self, pattern: str) -> list[Hit]:
        """For what is logged before the layers are placed, or else anywhere later."""
        return self.log.between(pattern, 0, self._line) or self.log[pattern]

    def listing(self, patterns: Sequence[str]) -> list[Hit]:
        """The latest list of the GPUs, one line for each, in whichever of these forms lists the most."""
        lists = []
        for hits in filter(None, map(self.before, patterns)):
            latest = {hit.value: hit for hit in hits if hits[-1].line - hit.line < ONE_LIST}
            lists.append(list(latest.values()))
        return max(lists, key=lambda hits: (len(hits), hits[-1].line), default=[])

    def later(self, pattern: str) -> list[Hit]:
        return self.log.between(pattern, self._line, (self._end or sys.maxsize) - 1)

    def after(self, pattern: str, words: str = "") -> list[Hit]:
        """For what is logged once they are, or else just before."""
        hits = [hit for hit in self.log[pattern] if words in hit.words]
        later = [hit for hit in self.later(pattern) if words in hit.words]
        return later or [hit for hit in hits if self._start < hit.line < self._line]


def bytes_in(words: str) -> int:
    """The sum of the sizes in these words. Engines write MB for MiB."""
    sizes = re.findall(r"(\d{1,9}(?:\.\d{1,9})?)[\s>]*([KMG]?)i?B", words, re.I)
    return sum(int(float(number) * _UNITS[unit.upper()]) for number, unit in sizes)


def captured(hit: Hit) -> list[str]:
    return [group for group in hit.groups if group]


def total_size(hits: Iterable[Hit], column: int = -1) -> Fact[int] | None:
    """The sum over devices. Where a pattern captures a device's name before its size, the last line of each counts."""
    latest = {captured(hit)[0] if len(captured(hit)) > 1 else str(hit.line): hit for hit in hits}
    if not latest:
        return None
    return Fact(sum(bytes_in(captured(hit)[column]) for hit in latest.values()), next(iter(latest.values())).source)
