"""A client for the engine's own HTTP endpoint, and the choice of where that endpoint listens."""

import errno
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from msgspec import Struct

from feed.base.failures import BadInput, Failure

# It is a quarter of the start of `status`, so it is imported with the first request.
if TYPE_CHECKING:
    import requests

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080


class ApiError(Exception):
    """The engine did not answer, or answered with an error."""

    def __init__(self, what: str, status: int | None = None) -> None:
        super().__init__(what)
        self.status = status


class Endpoint(Struct, frozen=True):
    host: str
    port: int
    api_key: str | None = None

    @classmethod
    def at(cls, url: str, api_key: str | None = None) -> "Endpoint":
        parts = urlsplit(url)
        return cls(parts.hostname or LOOPBACK, parts.port or DEFAULT_PORT, api_key)

    @property
    def address(self) -> str:
        """What the engine binds."""
        return _join(self.host, self.port)

    @property
    def url(self) -> str:
        """Where a client on this machine reaches it."""
        return "http://" + _join(self._reached_at, self.port)

    @property
    def _reached_at(self) -> str:
        return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)

    @property
    def is_loopback(self) -> bool:
        return all(ipaddress.ip_address(place[4][0]).is_loopback for place in self._places())

    @property
    def binding(self) -> tuple[socket.AddressFamily, Any]:
        """The family and the address of the engine's socket."""
        family, _, _, _, place = self._places()[0]
        return family, place

    def require_free(self) -> None:
        family, place = self.binding
        try:
            with socket.socket(family) as trial:
                # The closed connections of a server that has just stopped hold its port for a minute, against all but
                # a socket with the same options. On Windows they hold nothing, and the options mean something else.
                if sys.platform != "win32":
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                trial.bind(place)
            # Those options also share a port with a running llama-server, which only a connection shows.
            with socket.socket(family) as caller:
                caller.settimeout(0.2)
                if caller.connect_ex((self._reached_at, self.port)) == 0:
                    raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        except OSError as error:
            raise Failure(
                "network.port",
                f"Cannot listen on {self.address}: {error.strerror}.",
                "Choose another port with --port, or stop what uses it. `doctor status` lists this tool's servers.",
            ) from error

    def _places(self) -> list[Any]:
        try:
            return socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise BadInput(
                "input.usage",
                f"--host {self.host!r} is not an address of this machine.",
                "Give an IP address alone, such as 127.0.0.1 or 0.0.0.0. The port goes in --port.",
            ) from error

    def answers(self, path: str, *, refusal_counts: bool = False) -> bool:
        """A caller that lacks the API key learns from a refusal, too, that the server is there."""
        try:
            self._request(path, None, timeout=2).close()
        except ApiError as error:
            return refusal_counts and error.status in (401, 403)
        return True

    def call(self, path: str, body: object = None) -> Any:
        """GET, or POST when there is a body. It waits as long as the engine lives; the caller sets the deadline."""
        import requests

        with self._request(path, body) as response:
            try:
                return response.json()
            except requests.RequestException as error:
                raise ApiError(f"{path} gave no JSON: {error}") from error

    def delete(self, path: str, body: object) -> None:
        self._request(path, body, method="DELETE").close()

    def stream(self, path: str, body: object) -> Iterator[Any]:
        """The server-sent events of a streamed answer."""
        import requests

        with self._request(path, body) as response:
            try:
                for line in response.iter_lines(chunk_size=None):
                    if line.startswith(b"data:") and b"[DONE]" not in line[:12]:
                        yield json.loads(line.removeprefix(b"data:"))
            except (requests.RequestException, ValueError) as error:
                raise ApiError(f"{path} broke off: {error}") from error

    def _request(
        self, path: str, body: object, timeout: float | None = None, method: str = "POST"
    ) -> "requests.Response":
        import requests

        session = requests.Session()
        session.trust_env = False  # A proxy set for downloads has no way to this machine's own ports.
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        method = "GET" if body is None else method
        try:
            response = session.request(
                method, self.url + path, json=body, headers=headers, timeout=timeout, stream=True
            )
            if not response.ok:
                raise ApiError(f"{path} answered {response.status_code}: {response.text[:300]}", response.status_code)
        except requests.RequestException as error:
            raise ApiError(f"{path} did not answer") from error
        return response


class Piece(NamedTuple):
    text: str
    reasoning: bool
    """It is part of the model's thinking, and not of its answer."""


def pieces_of(event: Any) -> Iterator[Piece]:
    """The text in one event of a streamed answer."""
    if problem := event.get("error"):
        raise ApiError(f"the answer broke off: {problem}")
    for delta in (choice.get("delta") or {} for choice in event.get("choices") or ()):
        if text := delta.get("reasoning_content") or delta.get("reasoning"):
            yield Piece(text, reasoning=True)
        if text := delta.get("content"):
            yield Piece(text, reasoning=False)


def spare_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
