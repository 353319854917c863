"""Known engine bugs, as data in a feed."""

from msgspec import Struct


class Advisory(Struct, frozen=True, kw_only=True):
    id: str
    engine: str
    summary: str
    workaround: str
    link: str
