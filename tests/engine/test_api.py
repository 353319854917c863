import socket

import pytest

from engine.adapters.endpoint import LOOPBACK, Endpoint
from feed.base.failures import BadInput, Failure
from tests.support.ports import spare_port

# llama-server's HTTP library sets SO_REUSEPORT alone; most other servers set SO_REUSEADDR.
OPTIONS = pytest.mark.parametrize("option", [socket.SO_REUSEADDR, socket.SO_REUSEPORT])


def listen(option):
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, option, 1)
    listener.bind((LOOPBACK, 0))
    listener.listen()
    return listener


@OPTIONS
def test_a_port_is_busy_while_a_server_listens_and_free_as_soon_as_it_stops(option):
    with listen(option) as listener:
        endpoint = Endpoint(*listener.getsockname())
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()  # The side that closes first keeps the port in TIME_WAIT.
        with pytest.raises(Failure, match="already in use"):
            endpoint.require_free()
    endpoint.require_free()


@pytest.mark.parametrize(
    ("host", "loopback", "url"),
    [
        ("127.0.0.1", True, "http://127.0.0.1:80"),
        ("localhost", True, "http://localhost:80"),
        ("::1", True, "http://[::1]:80"),
        ("0.0.0.0", False, "http://127.0.0.1:80"),
        ("::", False, "http://[::1]:80"),
    ],
)
def test_which_hosts_are_private(host, loopback, url):
    assert (Endpoint(host, 80).is_loopback, Endpoint(host, 80).url) == (loopback, url)


def test_a_host_that_is_no_address_is_bad_usage():
    with pytest.raises(BadInput, match="--host"):
        Endpoint("..", spare_port()).require_free()
