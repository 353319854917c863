"""A disk of a known size, for tests whose outcome would otherwise go by the room on this machine's."""

import shutil
import subprocess

from tests.support.materials import need

UNSHARE = ["unshare", "-rm"]


def mounting(folder, options):
    """A prefix for a command in a mount namespace. An empty disk takes no memory, however large."""
    folder.mkdir(exist_ok=True)
    return ["sh", "-c", f'mount -t tmpfs -o {options} none "$0" && exec "$@"', folder]


def own_disk(folder, options):
    """The prefix of a command that finds an empty disk at `folder`."""
    need(shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0, "mount namespaces")
    return [*UNSHARE, *mounting(folder, options)]
