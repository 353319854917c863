"""Ports for servers that a test starts later.

One that the system picks may go to another worker's socket meanwhile. These lie below those that any system picks, and
each worker has its own.
"""

import contextlib
import os
import socket
from itertools import cycle, islice

EACH = 1000
FIRST = 20000 + EACH * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 12)
# Two runs on one machine start at different places.
_PORTS = islice(cycle(range(FIRST, FIRST + EACH)), os.getpid() * 97 % EACH, None)


def spare_port():
    for port in islice(_PORTS, EACH):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"The {EACH} ports from {FIRST} on are all taken.")
