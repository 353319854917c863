"""Founding cases 1b and 3: `setup --family deepseek --dry-run`, with no other option, plans a current DeepSeek."""

import pytest
from msgspec.structs import replace

from doctor.evidence.system import processor
from doctor.flow.machine import Machine
from doctor.flow.planning import make_plan
from doctor.flow.request import Request
from engine.install.state import State
from engine.install.store import Store
from feed.hardware.target import Target
from tests.support.disks import mounting
from tests.support.lab import stage
from tests.support.offers import machine
from tests.support.views import Unattended

CURRENT = "deepseek-v4-flash-0731:ud-iq2_xxs"
RAM_SPEED = 57 * 10**9


@pytest.fixture
def dry_run(cli, upstream, tmp_path, doctor_home):
    """On a simulated machine whose model cache is on an empty disk of 1 TB, and whose RAM has a known speed."""
    upstream.publish()
    disk = tmp_path / "disk"
    roomy = mounting(disk, "size=1T")

    def run(**described):
        # The choice goes by expected speed, and a fresh reading would be that of the busy machine under the tests.
        doctor_home.mkdir(parents=True, exist_ok=True)
        processor.with_processor(Target(platform="linux-x86_64", ram=described["ram_gib"] << 30))
        path = doctor_home / "bandwidth.json"
        reading = replace(processor.READING.read(path), all_cores=RAM_SPEED, adding=RAM_SPEED)
        processor.READING.write(path, reading)
        staged = stage({"gpus": ["RTX 5070 Ti"], **described}, tmp_path)
        env = staged.env | {"HF_HUB_CACHE": str(disk)}
        done = cli("setup", "--family", "deepseek", "--dry-run", "--json", prefix=[*staged.prefix, *roomy], env=env)
        assert done.code == 0, done
        assert processor.READING.read(path) == reading
        return done.json

    return run


def test_case_1b_gets_v4_flash_with_its_experts_on_the_cpu(dry_run):
    report = dry_run(host="wsl2", ram_gib=112, driver={"version": "595.79", "build": "595.54"})
    selected, plan = report["selected"], report["plan"]
    assert [selected[key] for key in ("feed", "backend", "verdict", "trust")] == [
        "upstream",
        "cuda",
        "native",
        "signed",
    ]
    assert (plan["model"]["id"], plan["memory"]["kind"]) == (CURRENT, "experts-on-cpu")
    assert "--n-cpu-moe" in plan["flags"]


def test_with_wsl2s_default_share_of_ram_it_is_told_why_it_gets_an_old_model(dry_run):
    plan = dry_run(host="wsl2", ram_gib=56, driver={"version": "595.79", "build": "595.54"})["plan"]
    assert plan["model"]["id"].startswith("deepseek-r1-")
    assert "DeepSeek V4 Flash" in plan["passed_over"] and ".wslconfig" in plan["passed_over"]


@pytest.mark.parametrize(("card", "gib"), [("RTX 4090 24G", 128), ("RTX 5070 Ti 16G", 112)], ids=["case 3", "case 1b"])
def test_windows_gets_v4_flash_on_a_signed_cuda_build_that_knows_it(upstream, doctor_home, monkeypatch, card, gib):
    """The step of `setup` that follows the probe, which needs Windows itself."""
    upstream.publish()
    monkeypatch.setattr("feed.base.disk.free_space", lambda _: 10**12)
    target = machine(card, driver="595.79", platform="windows-x86_64", ram=gib << 30)
    windows = Machine(env={}, target=target, has_gpu=True, faults=())
    plan = make_plan(Request(family="deepseek", dry_run=True), windows, State(), Store(doctor_home), Unattended())

    offer = plan.candidate.offer
    assert (plan.model.id, plan.memory.kind, plan.memory.findings) == (CURRENT, "experts-on-cpu", ())
    assert (offer.feed, offer.trust, offer.package.needs.backend) == ("upstream", "signed", "cuda")
    assert (plan.candidate.verdict, plan.candidate.unsure) == ("native", False)
    # Nor may a fallback be a build that cannot load it.
    assert all("deepseek4" in each.offer.package.needs.model_archs or each.unsure for each in plan.selection.candidates)
