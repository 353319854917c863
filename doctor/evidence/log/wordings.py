"""What an error that no sign knows is about, going by its vocabulary: a template, a download, a GPU's back end."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from doctor.evidence.log import harmless
from doctor.evidence.log.patterns import says
from doctor.evidence.log.scan import Hit, Log
from doctor.evidence.log.tables import any_of, tables
from doctor.evidence.signs import Sighting

_SAME_FAILURE = 400  # lines
_MOST_LINES = 60
_RAISED = re.compile(r"[A-Z]\w{0,40}(?:Error|Exception): |Exception: |what\(\): ")
# Folders, loggers' source lines and models' names hold words such as `cuda` and `grammar` whatever went wrong.
_PLACES = re.compile(r"[^\s'\"`=:]*[/\\](?=\w)|\S*\.(?:py|go):\d+\S*|(?<![\w.-])\w[\w.]*(?:-[\w.]+){4,}")
_FRAME = re.compile(r'File "|\braise \w')


def worded(errors: Iterable[Hit], log: Log) -> Iterator[Sighting]:
    """The first error of the last failure that reads like a known kind. Those after it are its consequences."""
    lines = _last_failure(errors, log)
    raised = [(hit, hit.context[found.start() :]) for hit in lines if (found := _RAISED.search(hit.context))]
    # A logger marks each line of a traceback as an error, and those are source code.
    before = takewhile(lambda hit: "Traceback" not in hit.text, lines)
    others = [(hit, hit.context) for hit in before]
    for hit, text in (*raised, *others):
        words = _PLACES.sub("", text)
        for sign in tables().wording:
            if says(any_of(sign.messages), words) and not (sign.unless and says(sign.unless, text)):
                yield Sighting(sign, (hit.source,))
                return


def _last_failure(errors: Iterable[Hit], log: Log) -> Sequence[Hit]:
    # Of several matches in one line, the one that shows most of it.
    lines = sorted({hit.line: hit for hit in sorted(errors, key=lambda hit: len(hit.context))}.values())
    if not lines:
        return ()
    last = lines[-1].line
    worked = (hit.line for sign in (harmless.FINISHED, harmless.ANSWERED) for hit in log.between(sign, 0, last - 1))
    start = max([last - _SAME_FAILURE, *worked])
    return [hit for hit in lines if hit.line > start and not _FRAME.search(hit.context)][-_MOST_LINES:]
