"""The widgets. They hold no state of the flow, and take no keys: the app tells them what to show."""

from typing import ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from rich.theme import Theme
from textual.widget import Widget
from textual.widgets import Static

from doctor.tui.lists import Listing, Row
from doctor.tui.parts import STYLES, text

_GAP = 2
_LEAST_NAME = 24
_NAME_END = 11
"""Room for a quantisation, which is what tells a model's rows apart."""


class Palette(Widget):
    """Never shown. It takes the named styles of `parts` from the style sheet."""

    COMPONENT_CLASSES: ClassVar[set[str]] = set(STYLES)

    def theme(self) -> Theme:
        return Theme({name: self.get_component_rich_style(name, partial=True) for name in STYLES})


class Card(Static):
    def __init__(self, id: str, title: str = "", classes: str = "") -> None:
        super().__init__(id=id or None, markup=False, classes=classes)
        self.border_title = title
        self.display = False

    def show(self, content: RenderableType | None, *, same_size: bool = False) -> None:
        """With `same_size`, the screen is not laid out again."""
        self.display = content is not None
        if content is not None:
            self.update(Group(content), layout=not same_size)


class Picker(Widget):
    """A list whose cursor also rests on rows that cannot be chosen, so that they can say why."""

    def __init__(self) -> None:
        super().__init__(id="picker")
        self.listing = Listing("", ())
        self.cursor = 0
        self.display = False

    @property
    def row(self) -> Row:
        return self.listing.rows[self.cursor]

    def show(self, listing: Listing | None) -> None:
        self.display = listing is not None
        if listing:
            self.listing, self.border_title = listing, listing.title
            self.move(0)

    def move(self, rows: int) -> None:
        count = len(self.listing.rows)
        self.cursor = max(0, min(self.cursor + rows, count - 1))
        self.border_subtitle = f"{self.cursor + 1} of {count}"
        self.styles.max_height = count + self.styles.gutter.height
        self.refresh()

    def render(self) -> RenderableType:
        rows, (width, height) = self.listing.rows, self.content_size
        widths = [max(cell.cell_len for cell in column) for column in zip(*(row.cells for row in rows), strict=True)]
        # Long names give way, so that the last column is not cut off.
        excess = max(sum(widths) + _GAP * len(widths) - width, 0)
        widths[0] = max(widths[0] - excess, min(widths[0], _LEAST_NAME))
        top = max(0, min(self.cursor - height // 2, len(rows) - height))
        lines = []
        for index, row in enumerate(rows[top : top + height], top):
            mark = (" ", "muted")
            if index == self.cursor:
                mark = ("❯", "accent")  # noqa: RUF001
            elif index == top > 0:
                mark = ("↑", "muted")
            elif index == top + height - 1 < len(rows) - 1:
                mark = ("↓", "muted")
            line = text(mark, " ")
            for cell, room in zip(row.cells, widths, strict=True):
                line += _fitted(cell, room) + Text(" " * _GAP)
            line.truncate(width, overflow="crop", pad=True)
            if index == self.cursor:
                line.stylize_before("cursor")
            lines.append(line)
        return Group(*lines)


def _fitted(cell: Text, room: int) -> Text:
    """Padded, or else shortened in the middle."""
    end = cell[-_NAME_END:] if cell.cell_len > room else Text()
    start = cell.copy()
    start.truncate(room - end.cell_len, overflow="ellipsis", pad=True)
    return start + end
