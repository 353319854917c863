import json
import os
import random
import shutil
import signal
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from engine.install.store import Store
from feed.base.failures import Failure
from tests.support.archives import member, offer_of, symlink, write_archive
from tests.support.disks import own_disk
from tests.support.web import serve

LIBRARY = random.Random(0).randbytes(200_000)
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture
def web(tmp_path):
    engine = [member("bin/server", b"serve", mode=0o755), symlink("lib/liba.so", "liba.so.1"), member("caf\udce9")]
    write_archive(tmp_path / "feed/engine.tar.xz", engine, "xz")
    write_archive(tmp_path / "feed/library.conda", [member("lib/liba.so.1", LIBRARY)], "conda")
    with serve(tmp_path / "feed") as web:
        yield web


@pytest.fixture
def offer(web):
    return offer_of(sorted(web.folder.iterdir()), web.url)


@pytest.fixture
def store(doctor_home):
    return Store(doctor_home)


def install(store, offer, **options):
    with store.stage(offer, **options) as staged:
        return store.commit(staged)


def failure_of(action, *arguments, **options):
    with pytest.raises(Failure) as caught:
        action(*arguments, **options)
    return caught.value.finding


def test_only_a_commit_installs_and_archives_are_kept_until_then(store, offer, web):
    assert store.needed_space(offer) == 5 * offer.package.download_size
    with store.stage(offer) as staged:
        assert (staged.root / "lib/liba.so").read_bytes() == LIBRARY
        assert store.installs() == []
    assert not staged.root.exists()
    assert failure_of(store.get, staged.id).id == "install.missing"
    with store.stage(offer) as staged:
        (staged.jit_cache / "kernel").write_text("compiled")
        done = store.commit(staged)
    assert store.installs() == [done] == [install(store, offer)]
    assert (done.jit_cache / "kernel").exists()
    assert (web.sent(), store.needed_space(offer), os.listdir(store.cache)) == (offer.package.download_size, 0, [])


def test_progress_reports_the_download_and_then_the_unpacking(store, offer):
    seen, total = [], offer.package.download_size
    with store.stage(offer, lambda *n: seen.append(("download", *n)), lambda *n: seen.append(("unpack", *n))):
        assert seen == sorted(seen, key=lambda report: report[0])
        assert ("download", total, total) in seen and seen[-1] == ("unpack", total, total)


def test_a_swapped_archive_installs_nothing(store, offer, web):
    (web.folder / "library.conda").write_bytes(bytes(offer.package.files[1].size))
    assert failure_of(install, store, offer).id == "trust.hash"
    assert (store.ids(), os.listdir(store.root / "staging")) == ([], [])


def relink(root):
    (root / "lib/liba.so").unlink()
    (root / "lib/liba.so").symlink_to("../bin/server")


CHANGES = {
    "edited": lambda root: (root / "bin/server").write_bytes(b"SERVE"),
    "cut": lambda root: (root / "lib/liba.so.1").write_bytes(b""),
    "deleted": lambda root: (root / "lib/liba.so.1").unlink(),
    "all deleted": shutil.rmtree,
    "mode": lambda root: (root / "bin/server").chmod(0o644),
    "relinked": relink,
    "planted library": lambda root: (root / "lib/libcuda.so.1").touch(),
    "manifest": lambda root: (root.parent / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_install_is_noticed_and_stays_until_its_repair_is_committed(store, offer, change):
    old = install(store, offer)
    CHANGES[change](old.root)
    assert failure_of(store.verify, old).id == "install.changed"
    with store.stage(offer) as staged:
        assert store.get(old.id) == old
        new = store.commit(staged)
    store.verify(new, deep=True)
    assert store.installs() == [new]
    # What the user added is theirs, and keeps the old folder.
    added = [path.name for path in old.root.parent.rglob("*") if path.is_file()]
    assert (len(added), old.root.parent.exists()) == ((1, True) if change == "planted library" else (0, False))


def test_a_copied_home_with_logs_in_it_is_still_intact(store, offer, tmp_path):
    (install(store, offer).root / "bin/server.log").touch()
    shutil.copytree(store.root, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    assert Store(tmp_path / "copy").intact(offer).root.is_relative_to(tmp_path / "copy")


def test_only_a_deep_check_hashes_files_that_look_untouched(store, offer):
    done = install(store, offer)
    manifest = json.loads((done.root.parent / "manifest.json").read_text())
    manifest["files"]["bin/server"][2] = "0" * 64
    (done.root.parent / "manifest.json").write_text(json.dumps(manifest))
    store.verify(done)
    assert "bin/server was changed" in failure_of(store.verify, done, deep=True).evidence
    assert install(store, offer, deep=True).root != done.root


def test_a_damaged_record_is_named_and_repaired(store, offer):
    done = install(store, offer)
    (done.root.parent / "install.json").write_bytes(bytes(100))
    assert (failure_of(store.get, done.id).id, store.installs()) == ("state.damaged", [])
    assert [install(store, offer)] == store.installs()


def test_the_same_files_from_another_feed_take_its_trust_level(store, offer):
    install(store, replace(offer, trust="local"))
    assert store.get(install(store, offer).id).offer.trust == "signed"


def test_remove_and_clean(store, offer):
    with store.stage(offer):
        pass
    assert (store.clean(), os.listdir(store.cache)) == (offer.package.download_size, [])
    done = install(store, offer)
    store.remove("../installs")
    assert store.installs() == [done]
    store.remove(done.id)
    assert os.listdir(store.root / "installs") == os.listdir(store.root / "staging") == []


def test_too_little_space_is_found_before_any_download(store, offer, web):
    huge = replace(offer, package=replace(offer.package, unpacked_size=10**18))
    assert (failure_of(install, store, huge).id, web.requests) == ("memory.disk", [])


CHILD = """
import os, signal, sys, msgspec
from engine.install.store import Store
from feed.catalog.packages import Offer
from feed.base.failures import Failure
from feed.base.files import home
store, offer = Store(home()), msgspec.json.decode(sys.argv[1], type=Offer)
def install():
    with store.stage(offer) as staged:
        store.commit(staged)
"""
REPORTING = f"{CHILD}\ntry: install()\nexcept Failure as failure: print(failure.finding.id)"


def child(code, offer, *prefix, **options):
    command = [*prefix, sys.executable, "-c", code, msgspec.json.encode(offer).decode()]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def test_the_lock_dies_with_its_process_and_its_leftovers_are_swept(store, offer):
    with child(f"{CHILD}\nwith store.stage(offer): print(flush=True); input()", offer) as other:
        other.stdout.readline()
        assert failure_of(install, store, offer).id == "state.busy"
        assert len(os.listdir(store.root / "staging")) == 1
        other.kill()
    install(store, offer)
    assert os.listdir(store.root / "staging") == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [("size=100k", "memory.disk"), ("size=300k", "memory.disk"), ("ro", "state.unwritable")],
    ids=["full while downloading", "full while unpacking", "read-only"],
)
def test_a_home_that_cannot_take_the_install(store, offer, options, expected):
    """On a small file system of its own. It looks roomy at first, as when something else fills it meanwhile."""
    roomy = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=10**9)\n"
    assert child(roomy + REPORTING, offer, *own_disk(store.root, options)).communicate()[0].strip() == expected


# For each number that it reads, forks a run that kills itself just before that file operation.
KILLER = """
import itertools, requests
for line in sys.stdin:
    if not os.fork():
        steps = itertools.count()
        def hook(event, arguments):
            if event.startswith(("open", "os.", "shutil.")) and event != "os.kill" and next(steps) == int(line):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        install()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@posix
@pytest.mark.parametrize("repair", [False, True], ids=["first install", "repair"])
def test_a_kill_at_any_point_leaves_a_whole_install_or_none_and_a_rerun_completes(store, offer, repair):
    chance, stride = random.Random(7), int(os.environ.get("DOCTOR_TEST_KILL_STRIDE", "5"))
    outcomes, step, code = set(), 0, None
    with child(CHILD + KILLER, offer) as killer:
        while code != 0:
            shutil.rmtree(store.root, ignore_errors=True)
            if repair:
                CHANGES["edited"](install(store, offer).root)
            print(step := step + chance.randint(1, stride), file=killer.stdin, flush=True)
            code = int(killer.stdout.readline())
            assert code in (0, -signal.SIGKILL)
            assert len(store.installs()) == len(store.ids()) >= repair
            assert all((one.root / "lib/liba.so").read_bytes() == LIBRARY for one in store.installs())
            outcomes.add((code, store.intact(offer, deep=True) is not None))
            store.verify(install(store, offer), deep=True)
            assert (len(os.listdir(store.root / "installs")), os.listdir(store.root / "staging")) == (1, [])
    assert {(-signal.SIGKILL, False), (0, True)} <= outcomes
    assert not repair or (-signal.SIGKILL, True) in outcomes
