"""A real HTTP server on loopback that serves a folder, keeps a log, and misbehaves on request.

    with serve(folder) as web:
        web.misbehave("drop", match="engine.tar", times=2, after=1000)
        download(f"{web.url}/engine.tar.gz", ...)
        assert web.sent("engine.tar") == size

It also answers requests in proxy form from the same folder, so it can be a proxy that contacts nobody.
"""

import contextlib
import gzip
import io
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

LOGIN_PAGE = b"<!DOCTYPE html>\n<html><head><title>Guest Wi-Fi</title></head><body>Sign in</body></html>\n"

FAULTS = {
    "drop": "closes the connection `after` so many bytes of the body",
    "stall": "goes silent `after` so many bytes of the body",
    "silent": "never answers",
    "trickle": "sends a byte every 20 ms",
    "ignore-range": "sends the whole file with status 200",
    "wrong-range": "starts a range one byte late, and says so",
    "no-length": "sends no Content-Length, and ends by closing (`after` so many bytes, if given)",
    "endless": "sends the file and then zeros, for as long as the client reads",
    "gzip": "compresses the body, whatever the client accepts",
    "login": "sends a login page with status 200",
    "status": "answers with `status`, `headers` and `body`",
    "headers": "adds `headers` to a normal answer",
}


@dataclass
class Request:
    path: str
    """Decoded, without the query."""
    target: str
    """As it was sent: with the query, and with scheme and host if the client took this server for a proxy."""
    headers: object
    status: int | None = None
    sent: int = 0
    """Bytes of the body."""


@dataclass
class Fault:
    kind: str = ""
    match: str = ""
    times: int | None = None
    after: int | None = None
    status: int = 503
    headers: dict = field(default_factory=dict)
    body: bytes = b""


class Web(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.routes = {}
        """From a path to a function that takes the `Request` and gives (status, headers, body), for APIs."""
        self.closing = threading.Event()
        self._faults = []
        self._lock = threading.Lock()

    def misbehave(self, kind, **details):
        """Apply one of FAULTS to requests whose path contains `match`, `times` times or for good."""
        assert kind in FAULTS
        self._faults.append(Fault(kind, **details))

    def redirect(self, match, location, **details):
        self.misbehave("status", match=match, status=302, headers={"Location": location}, **details)

    def behave(self):
        self._faults.clear()

    def sent(self, match=""):
        return sum(request.sent for request in self.requests if match in request.path)

    def fault_for(self, path):
        with self._lock:
            for fault in self._faults:
                if fault.match in path and fault.times != 0:
                    fault.times = fault.times and fault.times - 1
                    return fault
        return Fault()

    def server_bind(self):
        # HTTPServer's own looks up the host's name, which can take seconds.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()
        self.server_name, self.server_port = self.server_address


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.entry = Request(unquote(urlsplit(self.path).path), self.path, self.headers)
        self.server.requests.append(self.entry)
        self.fault = self.server.fault_for(self.entry.path)
        with contextlib.suppress(ConnectionError):
            self.answer()

    do_HEAD = do_CONNECT = do_GET

    def answer(self):
        web, fault = self.server, self.fault
        file = web.folder / self.entry.path.lstrip("/")
        if fault.kind == "silent":
            web.closing.wait()
        elif fault.kind == "status":
            self.send_bytes(fault.status, {}, fault.body)
        elif fault.kind == "login":
            self.send_bytes(200, {"Content-Type": "text/html"}, LOGIN_PAGE)
        elif self.entry.path in web.routes:
            self.send_bytes(*web.routes[self.entry.path](self.entry))
        elif ".." in file.relative_to(web.folder).parts or not file.is_file():
            self.send_bytes(404, {}, b"not found")
        elif fault.kind == "gzip":
            self.send_bytes(200, {"Content-Encoding": "gzip"}, gzip.compress(file.read_bytes()))
        else:
            with file.open("rb") as stream:
                self.send_file(stream, file.stat().st_size)

    def send_file(self, stream, size):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or self.fault.kind in ("ignore-range", "endless"):
            self.send(200, {"Accept-Ranges": "bytes"}, stream, size)
        elif int(asked[1]) >= size:
            self.send_bytes(416, {"Content-Range": f"bytes */{size}"}, b"")
        else:
            first, last = int(asked[1]) + (self.fault.kind == "wrong-range"), min(int(asked[2] or size), size - 1)
            stream.seek(first)
            self.send(206, {"Content-Range": f"bytes {first}-{last}/{size}"}, stream, last - first + 1)

    def send_bytes(self, status, headers, body):
        self.send(status, headers, io.BytesIO(body), len(body))

    def send(self, status, headers, stream, length):
        kind, closing = self.fault.kind, self.server.closing
        self.entry.status = status
        self.send_response(status)
        declared = {} if kind in ("no-length", "endless") else {"Content-Length": length}
        for name, value in {**declared, **headers, **self.fault.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if self.fault.after is not None or kind in ("drop", "stall"):
            length = min(length, self.fault.after or 0)
        while length and (chunk := stream.read(1 if kind == "trickle" else min(length, 1 << 20))):
            length -= len(chunk)
            self.write(chunk)
            if kind == "trickle" and closing.wait(0.02):
                return
        while kind == "endless" and not closing.is_set():
            self.write(bytes(1 << 16))
        if kind == "stall":
            closing.wait()

    def write(self, chunk):
        self.entry.sent += len(chunk)  # Before sending, so that a client that has the bytes finds them counted.
        self.wfile.write(chunk)


@contextlib.contextmanager
def serve(folder):
    web = Web(folder)
    thread = threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        yield web
    finally:
        web.closing.set()
        web.shutdown()
        web.server_close()


@contextlib.contextmanager
def closed_port():
    """The URL of a loopback port that refuses connections, and that nothing else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
