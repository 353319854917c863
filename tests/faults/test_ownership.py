"""A home that is also the user's folder: nothing of theirs is deleted or changed."""

import contextlib
import hashlib
import random
import shutil
import signal

import pytest
import requests

from tests.faults.test_home import small_disk
from tests.support.apps import contents, ollama_model, put
from tests.support.cli import Cli
from tests.support.engines import preload
from tests.support.lab import stand_in_driver
from tests.support.materials import FIXTURES
from tests.support.ports import spare_port

__all__ = ["small_disk"]

OUR_FOLDERS = ["staging", "downloads", "installs", "logs", "servers", "engine-data", "models", "cures", "sources"]
# Ordinary names, and ones as close to the tool's own as a user's come.
NAMES = [
    "notes.txt",
    "photos@2024/a.jpg",
    "0123456789ab/files/thesis.tex",
    "507f1f77bcf86cd799439011-invoice.pdf",
    "video.mp4.part",
    "Cargo.lock",
    "state.damaged",
    "proof-usage.log",
    "files/lib/model.gguf",
    ".hidden",
    "bandwidth.json",
    "upstream.json",
]


class Planted(dict):
    def plant(self, rng, folders, names, chance=1.0):
        for path in (folder / name for folder in folders for name in names):
            if not path.exists() and rng.random() < chance:
                with contextlib.suppress(FileExistsError, NotADirectoryError):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self[path] = rng.randbytes(20)
                    path.write_bytes(self[path])

    @property
    def harmed(self):
        return [str(path) for path, data in self.items() if not path.is_file() or path.read_bytes() != data]


def test_foreign_files_throughout_a_home_survive_every_command(site, cli, doctor_home, tmp_path):
    rng, theirs = random.Random(0), Planted()
    (doctor_home / "bandwidth.json").unlink()  # A foreign file is to have its name.
    theirs.plant(rng, [doctor_home / name for name in ("", *OUR_FOLDERS)], NAMES)
    theirs.plant(rng, [doctor_home / "feeds"], NAMES[:-2])
    theirs.plant(rng, [doctor_home / "logs"], [f"server-{site.port}.log"])
    theirs.plant(rng, [doctor_home / "installs"], ["backup-0123456789ab@1/files/a"])
    user, weights = tmp_path / "user", site.model.read_bytes()
    ollama_model(user / ".ollama/models", "mine/1b", model=weights)
    put(user / ".lmstudio/models/pub/Cut-GGUF/Cut-Q8_0.gguf", weights[:-999])
    put(user / ".cache/llama.cpp/loose.gguf", weights)
    put(user / "hub/models--pub--Hub-GGUF/snapshots/1/Hub-Q8_0.gguf", weights)
    log = put(user / "server.log", b"CUDA error: no kernel image is available for execution on the device\n")
    site.env |= {"HOME": str(user), "XDG_CACHE_HOME": str(user / ".cache"), "HF_HUB_CACHE": str(user / "hub")}
    of_other_apps = contents(user)

    def after(what):
        assert theirs.harmed == [], what
        assert contents(user) == of_other_apps, what
        ours = [path for path in doctor_home.rglob("*") if path.is_dir() and not any(map(path.match, ["files/lib/*"]))]
        theirs.plant(rng, [path for path in ours if len(path.parts) < len(doctor_home.parts) + 5], NAMES[:-2:3], 0.3)

    def run(*arguments, code=0):
        done = cli(*arguments, env=site.env)
        assert done.code == code, done
        after(arguments)

    def damage_the_engine():
        next(doctor_home.glob("installs/*/files/**/llama-server")).write_text("damaged")

    setup = ("setup", "--feed", "local", "--model", "mine:1b", "--no-serve")
    site.publish("1")
    assert cli(*setup, env=site.env).code != 0  # Nobody agrees to it.
    after("a declined setup")
    run(*setup, "--yes")
    damage_the_engine()
    run(*setup, "--yes")
    for version in "23":
        site.publish(version)
        run("update")
    with site.started("serve") as serve:
        serve.report()
        serve.stop(signal.SIGTERM)
    after("serve")
    # The stand-in engine can be neither timed nor given a second model, so these go only as far as they can.
    for command in (["bench", "--runs", "1"], ["tune", "--minutes", "0.1"], ["add", "loose"], ["drop", "loose"]):
        cli(*command, env=site.env)
        after(command)
    run("explain", log, code=1)
    run("setup", "--feed", "local", "--model", "cut", "--yes", code=1)
    completing = {"_DOCTOR_COMPLETE": "bash_complete", "COMP_WORDS": "doctor serve --model m", "COMP_CWORD": "3"}
    assert Cli(tmp_path)(env=site.env | completing).out == "plain,mine:1b\n"
    after("a completion")
    for command in (
        ["models"],
        ["completion", "bash"],
        ["serve", "--detach", "--port", site.port, "--model", "pub/Hub-GGUF"],
        ["chat", "Hello"],
        ["logs"],
        ["stop"],
        ["tune", "--reset"],
        ["rollback"],
        ["pin"],
        ["pin", "--off"],
        ["status", "--verify"],
        ["check", "--save", tmp_path / "machine.json"],
        ["run", "--", "true"],
        ["report"],
        ["select", "--feed", "local"],
        ["matrix", "--feed", "local", tmp_path / "machine.json"],
        ["inspect", site.model],
        ["unit"],
        ["feed", "update"],
        ["feed", "list"],
        ["remove", "previous"],
        ["remove", "--downloads"],
        ["remove", "--all"],
        ["feed", "remove", "local"],
    ):
        run(*command)
    assert cli("status", "--json").json["installs"] == []
    assert [path for path in doctor_home.glob("installs/**/*") if path.is_file() and path not in theirs] == []


def test_what_an_earlier_release_left_behind_is_still_cleared(cli, doctor_home):
    archive = b"an archive"
    name = f"downloads/{hashlib.sha256(archive).hexdigest()[:24]}-engine.tar.gz"
    manifest = next(FIXTURES.glob("release/3cdc8aa/**/manifest.json")).read_bytes()
    left = {
        name: archive,
        f"downloads/{'0' * 24}-other.tar.gz.part": b"half",
        "staging/0123456789ab/files/.unpack-0123456789ab/0": b"",
        "staging/ba9876543210/manifest.json": manifest,
        "staging/ba9876543210/files/llama-server": b"",
    }
    for path, data in left.items():
        (doctor_home / path).parent.mkdir(parents=True, exist_ok=True)
        (doctor_home / path).write_bytes(data)
    assert cli("remove", "--all", "--json").json["downloads_freed"] == len(archive + b"half")
    assert [*doctor_home.glob("staging/*"), *doctor_home.glob("downloads/*")] == []


def test_removing_says_which_folder_stays_for_the_users_sake(site, doctor_home):
    site.publish("1")
    site.install()
    (folder,) = doctor_home.glob("installs/*")
    (folder / "files" / "my-template.jinja").write_text("mine")
    (finding,) = site.run("remove", "--all").json["findings"]
    assert str(folder) in finding["summary"]
    assert [path.name for path in folder.rglob("*")] == ["files", "my-template.jinja"]
    site.install()
    assert (folder / "files" / "my-template.jinja").read_text() == "mine"


def test_a_file_that_only_looks_like_a_feed_is_set_aside_and_not_deleted(cli, doctor_home):
    (doctor_home / "feeds").mkdir(parents=True)
    (doctor_home / "feeds" / "news.json").write_text('["mine"]')
    assert cli("feed", "remove", "news").code == 0
    assert (doctor_home / "feeds" / "news.damaged").read_text() == '["mine"]'


@pytest.mark.parametrize("name", ["root.json", "mirror.json"])
def test_a_mirror_overwrites_no_file_of_the_users(site, cli, tmp_path, name):
    site.publish("1")
    (tmp_path / "usb").mkdir()
    (tmp_path / "usb" / name).write_text('["mine"]')
    assert cli("feed", "mirror", "--feed", "local", "usb", env=site.env).code == 2
    assert (tmp_path / "usb" / name).read_text() == '["mine"]'


@pytest.mark.real
def test_a_second_ollama_leaves_the_first_ones_model_alone(cli, tiny_model, doctor_home, tmp_path):
    preload("ollama", doctor_home)
    no_gpu = stand_in_driver(tmp_path, [])
    with contextlib.ExitStack() as servers:
        endpoints = []
        for name in ("first", "second"):
            model = shutil.copy(tiny_model, tmp_path / f"{name}.gguf")
            setup = ("setup", "--engine", "ollama", "--model", model, "--yes", "--port", spare_port(), "--json")
            endpoints.append(servers.enter_context(cli.started(*setup, env=no_gpu)).report()["endpoint"]["url"])
        listed = [requests.get(f"{url}/models").json()["data"] for url in endpoints]
    assert [[model["id"] for model in models] for models in listed] == [["first:latest"], ["second:latest"]]


def test_removing_works_on_a_full_disk(site, cli, small_disk):
    site.publish("1", files={"weights": random.Random(0).randbytes(100_000)})
    site.install()
    prefix, disk = small_disk()
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    done = cli("remove", "--all", "--json", prefix=prefix)
    assert (done.code, list(disk.glob("installs/*"))) == (0, [])
    status = cli("status", "--json", prefix=prefix)
    assert (status.code, status.json["active"]) == (0, None)
