"""Input past the stated limits. The files claim far more than could be read, so a slow refusal fails by time."""

import struct

import pytest

TERABYTE = 10**12

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def huge(tmp_path):
    """Makes a file of a terabyte that starts with the given bytes, and takes no room."""
    path = tmp_path / "huge"

    def write(head):
        with path.open("wb") as stream:
            stream.write(head)
            stream.truncate(TERABYTE)
        return path

    yield write
    path.unlink(missing_ok=True)


def gguf_head(*, tensors=0, keys=1):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


@pytest.mark.parametrize("command", [("check", "--from"), ("matrix",)], ids=["check", "matrix"])
def test_an_oversized_snapshot(cli, huge, command):
    refused = cli(*command, huge(b'{"schema": 1, "note": "'), "--json")
    assert (refused.code, refused.errors) == (2, ["input.unreadable"])
    assert "over 2 MB, the limit" in refused.json["findings"][0]["summary"]


def test_a_snapshot_that_is_nested_too_deeply(cli, tmp_path):
    (tmp_path / "deep.json").write_text("[" * 500_000)
    refused = cli("check", "--from", "deep.json", "--json")
    assert (refused.code, refused.errors) == (2, ["input.unreadable"])


@pytest.mark.parametrize(
    "head",
    [gguf_head(tensors=10**9), gguf_head() + struct.pack("<Q1sIQ", 1, b"k", 8, TERABYTE // 2)],
    ids=["a billion tensors", "a string of 500 GB"],
)
def test_an_oversized_model_header(cli, huge, head):
    refused = cli("inspect", huge(head), "--gpu", "sm_89", "--json")
    assert refused.code == 1 and "the limit" in refused.json["findings"][0]["summary"], refused


def test_an_endless_http_header(site, web):
    web.misbehave("headers", headers={"X-Padding": "x" * 10**6})
    refused = site.cli("feed", "update", "--json")
    assert (refused.code, refused.errors) == (1, ["network.failed"])
