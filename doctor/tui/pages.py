"""What each page holds: from a `Status` to the content of its cards."""

import re
from collections.abc import Callable, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from doctor.flow.events import Step
from doctor.flow.serving import QUESTION
from doctor.summary import summary_rows, verdict
from doctor.tui.parts import at_home, findings, hanging, labelled, text
from doctor.tui.status import Page, State, Status
from feed.findings import Finding

TITLES = {
    "failure": "What went wrong",
    "machine": "This machine",
    "serving": "Serving",
    "answer": "First answer",
    "example": "Try it",
    "tasks": "Proofs",
    "next": "Done",
    "plan": "Plan",
    "notes": "Findings",
    "libraries": "Driver libraries",
    "losers": "Not chosen",
}
"""Every card, in the order in which they are stacked."""

Cards = dict[str, RenderableType | None]

_MOST_LOSERS = 40
_LIBRARY_ROWS = ("libcuda", "JIT", "NVML")
_TASKS: dict[Step, str] = {
    "probe": "Cure",
    "unpack": "Package",
    "smoke": "Kernel",
    "prove": "Engine",
    "model": "Model",
    "precompile": "Compile",
    "start": "Server",
}
_MARKS: dict[State, tuple[str, str, str]] = {
    "waiting": ("○", "muted", "muted"),
    "running": ("●", "accent", "loud"),
    "passed": ("✓", "good", ""),
    "skipped": ("-", "warn", ""),
    "failed": ("✗", "bad", "bad"),
}
"""The mark, its style, and the style of the words."""


def cards(status: Status, page: Page) -> dict[str, RenderableType]:
    shown = _PAGES[page](status)
    if status.failure and page == status.page:
        shown["failure"] = findings(status.failure.findings)
    return {name: content for name, content in shown.items() if content is not None}


def next_step(status: Status) -> str:
    """After a setup that was asked not to serve."""
    if status.record.plan and status.record.plan.model:
        return "The engine is proven and the model is fetched. `doctor serve` starts the server."
    return "The engine is proven. `setup --family NAME` adds a model."


def _machine(status: Status) -> Cards:
    examination, prompt = status.examination, status.prompt
    if examination is None:
        return {"notes": _notes(status, Page.MACHINE)}
    rows = summary_rows(examination.snapshot)
    machine: list[tuple[str, str | Text]] = [row for row in rows if row[0] not in _LIBRARY_ROWS]
    libraries = [row for row in rows if row[0] in _LIBRARY_ROWS]
    if status.cured:
        machine.append(("Verdict", text(("✓ The proven cure is applied to the engine.", "good"))))
    elif not any(finding.severity == "error" for finding in examination.findings) and not examination.cure:
        machine.append(("Verdict", text((f"✓ {verdict(examination)}", "good"))))
    asked = prompt.findings if prompt else ()
    return {
        "machine": labelled(machine),
        "notes": _notes(status, Page.MACHINE, (*asked, *examination.findings)),
        "libraries": labelled(libraries) if libraries else None,
    }


def _plan(status: Status) -> Cards:
    plan = status.record.plan
    styles = {"Engine": "loud", "Model": "loud", "Download": "accent", "Flags": "muted"}
    rows = [(label, text((at_home(value), styles.get(label, "")))) for label, value in plan.rows()] if plan else []
    return {"plan": labelled(rows) if rows else None, "notes": _notes(status, Page.PLAN), "losers": _losers(status)}


def _losers(status: Status) -> RenderableType | None:
    rejected = status.record.rejected
    rows = [
        (
            text(("✗", "bad") if each.cause else ("-", "muted")),
            text(each.offer.package.label, (f": {each.reason}", "muted")),
        )
        for each in rejected[:_MOST_LOSERS]
    ]
    if more := len(rejected[_MOST_LOSERS:]):
        rows.append((text(), text((f"and {more} more, which `doctor select` lists", "muted"))))
    return hanging(rows) if rows else None


def _install(status: Status) -> Cards:
    done = text(next_step(status)) if status.ended and not status.failure else None
    return {"tasks": _tasks(status), "next": done, "notes": _notes(status, Page.INSTALL)}


def _tasks(status: Status) -> RenderableType:
    rows = []
    for task in status.tasks:
        mark, mark_style, style = _MARKS[task.state]
        label = text((mark, mark_style), " ", (_TASKS[task.step], "loud" if task.state == "running" else "muted"))
        rows.append((label, text((at_home(task.text), style))))
    return hanging(rows, gap=2)


def _serve(status: Status) -> Cards:
    serving, answered = status.record.serving, status.record.answer
    if serving is None:
        return {}
    said = text(" ".join(status.answer.split()), ("" if status.idle or answered else "▌", "accent"))
    answer: list[tuple[str, str | Text]] = [("Asked", QUESTION), ("Answer", said)]
    if answered and answered.tokens_per_second:
        answer.append(("Speed", text((f"{answered.tokens_per_second:.0f} tokens/s", "good"))))
    where = [
        ("URL", text((serving.url, "accent"), ("  (OpenAI-compatible)", "muted"))),
        ("Model", text(serving.model_name)),
    ]
    return {
        "serving": None if status.failure else labelled((f"{label:6}", value) for label, value in where),
        "answer": labelled(answer) if answered or not status.idle else None,
        "example": None if status.failure else _command(serving.example),
        "tasks": _tasks(status),
        "notes": _notes(status, Page.SERVE),
    }


def _command(line: str) -> RenderableType:
    """Broken where a shell allows it, so that it still runs when it is copied from the screen."""
    first, *options = re.split(r" (?=-[Hd] )", line)
    lines = [first, *(f"  {option}" for option in options)]
    return Group(*(text((each if each is lines[-1] else f"{each} \\", "code")) for each in lines))


def _notes(status: Status, page: Page, leading: Sequence[Finding] = ()) -> RenderableType | None:
    """Each finding once, and not at all if it is shown as the failure."""
    told = status.failure.findings if status.failure and page == status.page else ()
    seen = {(finding.id, finding.summary) for finding in told}
    shown = []
    for finding in (*leading, *(finding for where, finding in status.notes if where == page)):
        if (finding.id, finding.summary) not in seen:
            seen.add((finding.id, finding.summary))
            shown.append(finding)
    return findings(shown) if shown else None


_PAGES: dict[Page, Callable[[Status], Cards]] = {
    Page.MACHINE: _machine,
    Page.MODEL: lambda _: {},
    Page.PLAN: _plan,
    Page.INSTALL: _install,
    Page.SERVE: _serve,
}
