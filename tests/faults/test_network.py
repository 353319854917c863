"""Servers that misbehave, a proxy, and no network. Every address is a loopback port of the test's own."""

import random
import signal

import pytest

from tests.support.serving import chat
from tests.support.web import closed_port, serve

ARCHIVE = ".tar.gz"


@pytest.fixture
def package(site):
    return site.publish("1", files={"weights": random.Random(0).randbytes(400_000)})


def archive_requests(web):
    return [(each.status, each.headers["Range"]) for each in web.requests if each.path.endswith(ARCHIVE)]


def test_setup_gets_through_a_server_that_limits_fails_drops_stalls_and_ignores_ranges(site, web, package):
    web.misbehave("status", match="timestamp", times=1, status=503)
    web.misbehave("status", match=ARCHIVE, times=1, status=429, headers={"Retry-After": "1"})
    web.misbehave("status", match=ARCHIVE, times=1, status=503)
    for fault in ("drop", "stall"):
        web.misbehave(fault, match=ARCHIVE, times=1, after=100_000)
    web.misbehave("ignore-range", match=ARCHIVE)
    site.install()
    assert archive_requests(web) == [
        (429, None),
        (503, None),
        (200, None),
        (206, "bytes=100000-"),
        (200, "bytes=200000-"),
    ]
    assert site.run("status", "--verify").json["active"]["id"] == package.id


def test_a_server_that_stays_down_is_named_and_the_next_run_resumes(site, web, package):
    web.misbehave("drop", match=ARCHIVE, times=1, after=100_000)
    web.misbehave("status", match=ARCHIVE, status=503, headers={"Retry-After": "3600"})
    failed = site.setup("--engine-only")
    assert (failed.code, failed.errors) == (1, ["network.failed"])
    assert "HTTP 503" in failed.err and "3600 s" in failed.err
    web.behave()
    site.install()
    assert web.sent(ARCHIVE) == package.download_size


def test_a_login_page_is_a_network_fault_and_not_a_forgery(site, web, package, doctor_home):
    site.feed.add("local", web.url)  # So that it has a last copy of the catalog to go on with.
    web.misbehave("login")
    failed = site.setup("--engine-only")
    assert (failed.code, failed.errors) == (1, ["network.failed"])
    assert "login page" in failed.json["findings"][0]["summary"]
    assert list(doctor_home.glob("installs/*")) == list(doctor_home.glob(f"downloads/*{ARCHIVE}")) == []


def test_downloads_use_the_proxy_and_the_engines_endpoint_does_not(site, package):
    with serve(site.feed.folder) as proxy, closed_port() as origin:
        env = {"no_proxy": "", "NO_PROXY": ""}
        env |= {spell(f"{kind}_proxy"): proxy.url for kind in ("http", "all") for spell in (str.lower, str.upper)}
        assert site.cli("feed", "add", "local", origin, "--root", site.feed.root, env=env).code == 0
        with site.started("setup", "--feed", "local", "--yes", "--model", site.model, env=env) as setup:
            report = setup.report()
            assert report["answer"]["text"] == chat(report["endpoint"]["url"]) == "It is Paris."
            setup.stop(signal.SIGTERM)
    assert proxy.sent(ARCHIVE) == package.download_size
    assert [each.target for each in proxy.requests if not each.target.startswith(f"{origin}/")] == []


def test_without_a_network_a_download_fails_clearly_and_the_install_stays(site, web, package, cli, namespaces):
    site.install()
    site.publish("2")
    site.feed.add("local", web.url)

    def offline(*arguments):
        return cli(*arguments, "--json", prefix=["unshare", "-rn"], env=site.env)

    failed = offline("update")
    assert (failed.code, failed.errors) == (1, ["network.failed"])
    assert "feed mirror" in failed.json["findings"][0]["fix"]["text"]
    assert offline("status").json["active"]["version"] == "1"
    assert offline("check").code == 0
