"""`setup`, `select` and `update` with the upstream feed, through the command line."""

import re
import signal
import subprocess

import pytest

from engine.install.store import Store
from engine.proving import tiny
from tests.support.engines import cpu_engine
from tests.support.lab import stand_in_driver
from tests.support.materials import cached
from tests.support.ports import spare_port
from tests.support.serving import chat
from tests.support.stand_in_engine import stand_in_package
from tests.support.upstream import REPOSITORY, flat_archive
from tests.support.web import closed_port

# On Ubuntu 22.04, so that this machine's own C library will do.
CPU = "ubuntu-x64.tar.gz"


@pytest.fixture
def run(cli, tmp_path):
    no_gpu = stand_in_driver(tmp_path, [])
    return lambda *arguments, env=None: cli(*arguments, "--json", env=no_gpu | (env or {}))


@pytest.fixture
def release(upstream, tmp_path):
    def publish(number, fault=None, **options):
        archive = stand_in_package(tmp_path, str(number), fault=fault)
        upstream.publish({CPU: archive}, tag=f"b{number}", only=True, **options)

    return publish


def install(run, *arguments, **options):
    return run("setup", "--engine-only", "--yes", *arguments, **options)


def active(run):
    engine = run("status").json["active"]
    return engine and (engine["feed"], engine["version"], engine["trust"])


def warnings(result):
    found = (each["id"] for each in result.json["findings"] if each["severity"] == "warning")
    return [id for id in found if id.startswith(("trust.", "network."))]


def test_a_4090_on_windows_gets_a_signed_cuda_build_with_no_other_option(upstream, cli):
    upstream.publish()
    selected = cli("select", "--gpu", "RTX 4090", "--platform", "windows", "--json").json["selected"]
    assert [selected[key] for key in ("backend", "verdict", "feed", "trust", "released")] == [
        *("cuda", "native", "upstream", "signed", "2026-11-23")
    ]
    upstream.web.requests.clear()
    assert "cuda135" in cli("select", "--gpu", "RTX 4090", "--platform", "windows", "--offline").out
    assert "llama.cpp 12651 metal" in cli("feed", "list", "upstream").out
    assert "upstream" not in cli("matrix", "--platform", "windows", "--json").out
    assert upstream.web.requests == []


def test_it_is_installed_updated_and_kept_without_github(upstream, release, run, doctor_home):
    release(12651)
    assert install(run).code == 0
    assert active(run) == ("upstream", "12651", "signed")
    (installed,) = Store(doctor_home).installs()
    assert (installed.offer.measured, installed.offer.package.needs.libraries) == (True, ())
    release(12700, attested=False)
    passed_over = run("update")
    assert (passed_over.code, passed_over.json["updated"], warnings(passed_over)) == (0, False, ["trust.unsigned"])
    release(12800)
    assert run("update").json["updated"]
    with closed_port() as url:
        again = install(run, env={"GITHUB_API_URL": url})
        assert (again.code, warnings(again)) == (0, ["network.failed"])
        assert install(run, "--feed", "upstream", env={"GITHUB_API_URL": url}).errors == ["network.failed"]
    upstream.web.requests.clear()
    assert install(run, "--offline").code == 0
    assert (active(run), upstream.web.requests) == (("upstream", "12800", "signed"), [])


def test_yes_never_stands_for_trust_and_nothing_stands_for_a_false_attestation(upstream, release, run):
    release(12651, attested=False)
    refused = install(run, "--feed", "upstream")
    assert (refused.code, refused.errors) == (3, ["trust.unsigned"])
    upstream.file(upstream.sigstore.attest("someone/llama.cpp", upstream.digests))
    false = install(run, "--from", f"github:{REPOSITORY}", "--allow-unsigned")
    assert (false.code, false.errors, upstream.web.sent(CPU)) == (3, ["trust.signature"], 0)
    release(12700, attested=False)
    assert install(run, "--allow-unsigned").code == 0
    assert active(run) == ("upstream", "12700", "upstream hash")
    upstream.web.requests.clear()
    assert run("pin").code == install(run, "--allow-unsigned").code == 0
    assert upstream.web.requests == []


def test_an_archive_that_is_not_the_attested_one_is_refused(upstream, release, run, tmp_path):
    release(12651)
    archive = tmp_path / "engine-12651-host.tar.gz"
    archive.write_bytes(archive.read_bytes()[::-1])
    assert (install(run).errors, active(run)) == (["trust.hash"], None)


@pytest.fixture
def run_with_local_feed(site, run):
    """Beside upstream's, a signed feed in a folder offers version 12000."""
    site.publish("12000", archs=())
    return run


def test_a_download_that_fails_or_is_forbidden_goes_on_to_another_feed(upstream, release, run_with_local_feed):
    run = run_with_local_feed
    release(12651)
    upstream.web.misbehave("status", match=CPU, status=404)
    done = install(run)
    assert (done.code, warnings(done), active(run)) == (0, ["network.failed"], ("local", "12000", "signed"))
    upstream.web.requests.clear()
    offline = install(run, "--offline", "--engine", "llama.cpp")
    assert (offline.code, offline.json["selected"]["feed"], upstream.web.requests) == (0, "local", [])


@pytest.mark.parametrize("signer", [None, "someone/llama.cpp"])
def test_a_fallback_is_held_to_the_same_trust(upstream, site, run, tmp_path, signer):
    site.publish("13000", archs=(), fault="exit")
    site.publish("12000", archs=())
    upstream.publish({CPU: stand_in_package(tmp_path, "12651")}, only=True, attested=False)
    if signer:
        upstream.file(upstream.sigstore.attest(signer, upstream.digests))
    done = install(run, *["--allow-unsigned"] * bool(signer))
    assert (done.code, active(run), upstream.web.sent(CPU)) == (0, ("local", "12000", "signed"), 0)
    assert ("trust.signature" if signer else "trust.unsigned") in warnings(done)


@pytest.mark.real
def test_a_real_llama_cpp_goes_from_the_release_to_a_right_answer(upstream, cli, tmp_path, tiny_model):
    engine = cpu_engine()

    def pack(folder):
        linked = subprocess.check_output(["ldd", engine / "bin/llama-server"], text=True)
        libraries = [path for path in re.findall(r"=> (.+) \(", linked) if path.startswith(str(engine))]
        # What its BLAS opens at run time, for the plainest code on one thread.
        libraries += [
            next(engine.glob(f"lib/libmkl_{part}.so.*")) for part in ("core", "intel_lp64", "sequential", "def")
        ]
        flat_archive(folder / CPU, [engine / "bin/llama-server", *libraries])

    upstream.publish({CPU: cached(f"flat-mkl-{engine.name}", pack) / CPU}, only=True)
    arguments = ("--model", tiny_model, "--port", spare_port(), "--yes", "--json")
    env = stand_in_driver(tmp_path, []) | {"MKL_THREADING_LAYER": "SEQUENTIAL", "MKL_CBWR": "COMPATIBLE"}
    with cli.started("setup", "--feed", "upstream", *arguments, env=env) as setup:
        report = setup.report()
        assert (report["selected"]["feed"], report["selected"]["trust"]) == ("upstream", "signed")
        assert chat(report["endpoint"]["url"], tiny.PROMPT, max_tokens=tiny.TOKENS).strip() == tiny.expected_answer()
        assert setup.stop(signal.SIGINT).code == 0
