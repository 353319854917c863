"""Trouble on the user's own machine: its disk, its paths, its ports, and the files that the tool keeps."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support.serving import chat


@pytest.fixture
def small_disk(namespaces, doctor_home, tmp_path):
    """Moves the home onto a disk of 4 MB. It gives the command prefix that sees the disk, and a path to it for us."""
    with contextlib.ExitStack() as stack:

        def move():
            copy = shutil.copytree(doctor_home, tmp_path / "home-copy")
            script = 'mount -t tmpfs -o size=4m none "$1" && cp -r "$0"/. "$1" && echo mounted && cat'
            command = ["unshare", "-rm", "sh", "-c", script, copy, doctor_home]
            holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline() == b"mounted\n"
            prefix = ["nsenter", "--target", str(holder.pid), "--user", "--mount", "--preserve-credentials"]
            return prefix, Path(f"/proc/{holder.pid}/root{doctor_home}")

        yield move


def held_back(site, web, package, meanwhile):
    """Call `meanwhile` when the package's archive is asked for, and only then send it."""

    def route(_):
        meanwhile()
        return 200, {}, site.feed.archive_file(package).read_bytes()

    web.routes[f"/{package.files[0].path}"] = route


def test_a_full_disk_keeps_the_old_engine_and_the_update_completes_once_there_is_room(site, web, cli, small_disk):
    site.publish("1")
    site.install()
    package = site.publish("2", files={"weights": random.Random(0).randbytes(500_000)})
    prefix, disk = small_disk()

    def run(*arguments):
        return cli(*arguments, "--json", prefix=prefix, env=site.env)

    def fill():
        with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    held_back(site, web, package, fill)
    for when in ("it fills during the download", "it is full from the start"):
        failed = run("update")
        assert (failed.code, failed.errors) == (1, ["memory.disk"]), when
    status = run("status", "--verify")
    assert (status.code, status.json["active"]["version"]) == (0, "1")
    web.routes.clear()
    (disk / "filler").unlink()
    assert run("update").json["updated"]


def test_a_read_only_home_is_named_and_what_only_reads_still_works(site, cli, small_disk, doctor_home):
    site.publish("1")
    site.install()
    prefix, _ = small_disk()
    subprocess.run([*prefix, "mount", "-o", "remount,bind,ro", doctor_home], check=True)
    for command in (["setup", "--feed", "local", "--engine-only", "--yes"], ["serve", "--port", site.port]):
        refused = cli(*command, "--json", prefix=prefix, env=site.env)
        assert (refused.code, refused.errors) == (1, ["state.unwritable"])
        assert str(doctor_home) in refused.json["findings"][0]["summary"]
    for command in (["status"], ["check"], ["select", "--feed", "local"]):
        done = cli(*command, prefix=prefix, env=site.env)
        assert done.code == 0, done


def test_of_two_setups_at_once_the_second_is_refused_and_the_first_completes(site, web):
    asked, release = threading.Event(), threading.Event()
    held_back(site, web, site.publish("1"), lambda: (asked.set(), release.wait(120)))
    with site.started("setup", "--feed", "local", "--engine-only", "--yes") as first:
        first.wait_for(lambda _: asked.is_set())
        second = site.setup("--engine-only")
        release.set()
        assert (second.code, second.errors) == (1, ["state.busy"])
        assert first.process.wait(120) == 0
    assert site.versions == ["1", None]


def test_spaces_quotes_and_non_ascii_in_every_path_under_an_ascii_locale(site, tmp_path):
    odd = tmp_path / "Zoë's 模型 (100%) #1 $HOME"
    shutil.copytree(site.feed.folder, odd / "my feed")
    site.feed.folder = odd / "my feed"
    site.publish("1", files={"share/read mé.txt": b"hello"})
    model = shutil.copy(site.model, odd / "größes modell.gguf")
    env = {"DOCTOR_HOME": str(odd / "home"), "TMPDIR": str(odd), "LC_ALL": "C"}
    assert site.cli("feed", "add", "local", site.feed.folder, "--root", site.feed.root, env=env).code == 0
    with site.started("setup", "--feed", "local", "--yes", "--model", model, env=env) as setup:
        assert chat(setup.report()["endpoint"]["url"]) == "It is Paris."
        assert setup.stop(signal.SIGTERM).code == 0
    assert str(model) in site.last_run["arguments"]


def test_a_busy_port_stops_serve_and_setup_moves_from_a_port_that_was_not_named(site):
    site.publish("1")
    site.install()
    with socket.create_server(("127.0.0.1", site.port)):
        refused = site.run("serve")
        assert (refused.code, refused.errors) == (1, ["network.port"])
        with site.cli.started("setup", "--feed", "local", "--yes", "--json", env=site.env) as setup:
            url = setup.report()["endpoint"]["url"]
            assert f":{site.port}/" not in url and chat(url) == "It is Paris."
            setup.stop(signal.SIGTERM)


def test_a_damaged_state_file_is_named_kept_and_repaired_without_a_download(site, web, doctor_home):
    site.publish("1")
    site.install()
    state, sent = doctor_home / "state.json", web.sent("packages")
    whole = state.read_bytes()
    damage = {"status": bytes(len(whole)), "rollback": b'{"schema": 1, "engine": []}', "serve": whole[:100]}
    for command, data in damage.items():
        state.write_bytes(data)
        refused = site.run(command)
        assert (refused.code, refused.errors) == (1, ["state.damaged"])
    site.install()
    assert (state.read_bytes(), state.with_suffix(".damaged").read_bytes()) == (whole, whole[:100])
    assert web.sent("packages") == sent


def test_a_changed_file_is_never_run_and_setup_replaces_it(site, doctor_home):
    site.publish("1")
    site.install()
    (server,) = doctor_home.glob("installs/*/files/bin/llama-server")
    original, times, last_run = server.read_bytes(), server.stat(), site.last_run
    # The same length, and the same time of modification.
    server.write_bytes(original.replace(b"Paris", b"Parma"))
    os.utime(server, ns=(times.st_atime_ns, times.st_mtime_ns))
    refused = site.run("serve")
    assert (refused.code, refused.errors, site.last_run) == (1, ["install.changed"], last_run)
    site.install()
    assert [path.read_bytes() for path in doctor_home.glob("installs/*/files/bin/llama-server")] == [original]
