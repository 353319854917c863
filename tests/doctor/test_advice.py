"""The table of advice: whole, and never in the terms of another app or system."""

import itertools
import re
import tomllib
from collections import Counter
from typing import get_args

import pytest

from doctor.diagnosis.advice.table import BLANK, table, word
from doctor.diagnosis.advice.wheels import torch_build
from doctor.evidence.known import App, Evidence, Fact, Run
from doctor.evidence.snapshot import Host, Snapshot
from doctor.evidence.source import Source
from engine.driver.records import CudaProbe
from feed.hardware.device import Device
from tests.support.materials import ROOT

SYSTEMS = ("linux", "windows", "macos", "unknown")
VENDORS = ("nvidia", "amd", "intel", "apple")
STATES = (
    "wsl",
    "container",
    "container+kubernetes",
    "jetson",
    "vulkan",
    "stale",
    "localai",
    "layers-asked",
    "amdvlk",
    "from-source",
)
VALUES = dict.fromkeys(("kind", "cuda", "arch", "wanted", "flag", "holders", "tokens", "file", "pid", "cpus"), "X")


def evidence(app=None, system="linux", vendor="nvidia", arch="", cuda=None):
    machine = Snapshot(host=Host(platform=f"{system}-x86_64"), cuda=CudaProbe(api_version=cuda))
    gpu = Fact(Device(vendor=vendor, arch=arch), Source("machine", "a GPU"))
    return Evidence(machine=machine, gpus=(gpu,), run=Run(app=app))


def test_every_cause_has_advice_and_every_variant_names_real_circumstances():
    assert table().causes.keys() <= table().entries.keys()
    known = {*get_args(App), *SYSTEMS, *VENDORS, "wsl", "container", "kubernetes", "jetson", "vulkan", "stale"}
    known |= {"localai", "layers-asked", "amdvlk", "from-source"}
    for name, variants in table().entries.items():
        assert "any" in variants, name
        assert {part for variant in variants for part in variant.split("+")} <= {"any", *known}, name


def test_no_entry_stands_in_two_files():
    files = [path for path in (ROOT / "doctor/diagnosis/advice").rglob("*.toml") if path.name != "causes.toml"]
    names = Counter(name for path in files for name in tomllib.loads(path.read_text("utf-8")))
    assert [name for name, count in names.items() if count > 1] == []


def test_every_blank_is_filled_for_every_app_and_system():
    texts = [f"{{{name}}}" for name in table().entries] + [cause.decide for cause in table().causes.values()]
    for app, system in itertools.product((None, *get_args(App)), SYSTEMS):
        assert not re.search("[{}]", word(" ".join(texts), evidence(app, system), VALUES))


def circumstances_of(name):
    """Those that the entry tells apart, itself or through its blanks."""
    entries, reached = table().entries, [name]
    for each in reached:
        blanks = {blank.lower() for text in entries[each].values() for blank in BLANK.findall(text)}
        reached += (blanks & entries.keys()) - set(reached)
    return {part for each in reached for variant in entries[each] for part in variant.split("+")}


def test_no_advice_says_a_sentence_twice(monkeypatch):
    cases = itertools.product((None, *get_args(App)), SYSTEMS, (None, *VENDORS), ("any", *STATES))
    holdings = [frozenset(("any", app, system, vendor, *state.split("+"))) for app, system, vendor, state in cases]
    shown, repeating = evidence(), set()
    for name in table().entries:
        told_apart = circumstances_of(name)
        for holding in {each & told_apart for each in holdings}:
            monkeypatch.setattr("doctor.diagnosis.advice.table.circumstances", lambda _, holding=holding: holding)
            sentences = re.split(r"(?<=\.) ", word(f"{{{name}}}", shown, VALUES))
            repeating |= {(name, each) for each in sentences if sentences.count(each) > 1}
    assert not repeating


@pytest.mark.parametrize(
    ("circumstances", "entries", "foreign"),
    [
        ({"app": "pytorch"}, ["cpu.build", "arch.no-kernel-image", "memory.vram"], "llama|ggml|cmake"),
        ({"app": "ollama"}, ["memory.vram", "partial.context", "partial.asked", "cpu.build"], "-ngl|`-c`|cmake"),
        ({"system": "macos", "vendor": "apple"}, ["loader.missing-library", "memory.vram"], "LD_LIBRARY|CUDA|nvidia"),
        ({"system": "windows"}, ["loader.missing-library", "driver.not-loaded", "driver.uvm"], "LD_LIBRARY|sudo"),
        ({"vendor": "amd"}, ["driver.crash", "memory.vram", "driver.too-old"], "nvidia"),
    ],
)
def test_advice_is_not_in_the_terms_of_another_app_or_system(circumstances, entries, foreign):
    for name in entries:
        assert not re.search(foreign, word(f"{{{name}}}", evidence(**circumstances), {}), re.I), name


@pytest.mark.parametrize(
    ("app", "entry", "gone"),
    [
        ("vllm", "bug.pinned", "VLLM_USE_V2_MODEL_RUNNER"),
        ("vllm", "memory.host", "--swap-space"),
        ("vllm", "bug.attention", "VLLM_ATTENTION_BACKEND"),
        ("ollama", "state.noexec", "OLLAMA_TMPDIR"),
    ],
)
def test_a_setting_that_an_engine_has_dropped_is_advised_only_for_older_versions(app, entry, gone):
    sentences = word(f"{{{entry}}}", evidence(app), VALUES).split(". ")
    (sentence,) = (each for each in sentences if gone in each)
    assert "older versions" in sentence.lower()


def test_a_value_from_a_log_stays_text():
    assert word("{kind}.", evidence(), {"kind": "{update}"}) == "{update}."


@pytest.mark.parametrize(
    ("arch", "cuda", "build"),
    [
        ("sm_86", 12080, "the cu128 build"),
        ("sm_89", 13020, "the cu130 build"),
        ("sm_86", 12020, "the cu126 build"),
        ("sm_86", 11080, "the cu118 build"),
        ("sm_61", 13000, "the cu126 build"),
        ("sm_120", None, "the cu128 build"),
        ("sm_120", 11080, "the cu128 build, which needs"),
    ],
)
def test_the_pytorch_build_fits_both_card_and_driver(arch, cuda, build):
    assert torch_build(evidence(arch=arch, cuda=cuda)).startswith(build)
