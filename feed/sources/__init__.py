"""Builds from outside the signed feeds: conda channels, GitHub releases, Strata feeds and local files."""

from feed.sources.local import local_offer
from feed.sources.measuring import measure_staged
from feed.sources.spec import offers_from

__all__ = ["local_offer", "measure_staged", "offers_from"]
