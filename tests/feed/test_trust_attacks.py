"""A feed on a real loopback server is spoiled in one way; the real command line must exit 3 and install nothing."""

import shutil

import pytest

from engine.install.store import Store
from tests.support.binaries import engine_archive
from tests.support.feeds import Feed
from tests.support.web import serve


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archives")
    return [engine_archive(folder / f"engine-{n}.tar.gz", [], files={"NOTES": b"%d" % n}) for n in (1, 2)]


@pytest.fixture
def feed(tmp_path, archives, measured_home):
    feed = Feed(tmp_path)
    feed.package = feed.publish(archives[0])
    with serve(feed.folder) as feed.web:
        feed.add("team", feed.web.url)
        yield feed


def wrong_key(feed, archives):
    other = Feed(feed.folder.parent, "other")
    other.publish(archives[0])
    other.publish(archives[1], version="2")
    shutil.copytree(other.folder, feed.folder, dirs_exist_ok=True)


def edited_catalog(feed, archives):
    path = feed.catalog_file
    path.write_bytes(path.read_bytes().replace(b'"version": "1"', b'"version": "9"'))


def swapped_archive(feed, archives):
    path = feed.archive_file(feed.package)
    path.write_bytes(archives[1].read_bytes().ljust(path.stat().st_size)[: path.stat().st_size])


def oversized_archive(feed, archives):
    feed.web.misbehave("endless", match="engine-1.tar.gz")


def replayed_metadata(feed, archives):
    with feed.restored_afterwards():
        feed.revoke(feed.package)
        feed.add("team", feed.web.url)


def expired_timestamp(feed, archives):
    feed.expire()


def rotated_out_key(feed, archives):
    with feed.restored_afterwards():
        feed.rotate()
        feed.add("team", feed.web.url)
    # The thief hides the new root, and signs versions newer than any that the client has seen.
    feed.publish(archives[1], version="2")
    feed.publish(archives[1], version="3")


ATTACKS = {
    wrong_key: "trust.signature",
    edited_catalog: "trust.hash",
    swapped_archive: "trust.hash",
    oversized_archive: "trust.hash",
    replayed_metadata: "trust.rollback",
    expired_timestamp: "trust.expired",
    rotated_out_key: "trust.signature",
}


@pytest.mark.parametrize("attack", ATTACKS, ids=lambda attack: attack.__name__)
def test_setup_exits_3_and_installs_nothing(attack, feed, archives, cli, doctor_home):
    attack(feed, archives)
    result = cli("setup", "--feed", "team", "--engine-only", "--yes", "--allow-cpu", "--json")
    assert (result.code, result.errors) == (3, [ATTACKS[attack]])
    assert not Store(doctor_home).installs()
    assert not list(doctor_home.rglob("llama-server"))


def test_an_unspoiled_feed_gets_as_far_as_running_its_engine(feed, cli):
    result = cli("setup", "--feed", "team", "--engine-only", "--yes", "--allow-cpu", "--json")
    assert (result.code, result.errors[0]) == (1, "engine.failed")  # Its server is an empty program.
    assert feed.web.sent("engine-1.tar.gz") == feed.package.download_size


def test_update_exits_3_and_still_updates_the_other_feeds(feed, archives, cli, tmp_path):
    other = Feed(tmp_path, "other")
    other.add("zeta")
    other.publish(archives[1])
    edited_catalog(feed, archives)
    result = cli("feed", "update", "--json")
    assert (result.code, result.errors) == (3, ["trust.hash"])
    assert {each["name"]: each["packages"] for each in result.json["feeds"]}["zeta"] == 1


def test_add_with_another_feeds_root_records_nothing(feed, cli, tmp_path, doctor_home):
    result = cli("feed", "add", "new", feed.web.url, "--root", Feed(tmp_path, "other").root, "--json")
    assert (result.code, result.errors) == (3, ["trust.signature"])
    assert [path.name for path in (doctor_home / "feeds").glob("*.json")] == ["team.json"]
