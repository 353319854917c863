"""Unpacks archives that may be hostile, and packs folders reproducibly.

Unpacking has two steps. First each member's bytes go to a numbered file in a spool folder, so that no name from an
archive reaches the file system and archives can be read side by side. Then one thread gives the files their names.
"""

from feed.archives.formats import is_archive
from feed.archives.pack import pack_folder
from feed.archives.unpacker import Unpacker, unpack, unpack_all

__all__ = ["Unpacker", "is_archive", "pack_folder", "unpack", "unpack_all"]
