"""The tables of signs: every wording is held against its example, and every name in them exists."""

import json
import re
from typing import get_args

import pytest

from doctor.diagnosis.advice.table import BLANK, table, word
from doctor.diagnosis.rules.printed.weighing import TOPICS
from doctor.evidence.known import App, Evidence, Run
from doctor.evidence.log.noise import is_broken_answer, is_noise
from doctor.evidence.log.patterns import alternatives, says
from doctor.evidence.log.read import read_log
from doctor.evidence.log.tables import tables
from doctor.evidence.signs import Product
from doctor.evidence.snapshot import Host, Snapshot
from feed.base.secrets import without_secrets
from tests.support.materials import FIXTURES

TABLES = tables()
ROWS = (*TABLES.sign, *TABLES.wording, *TABLES.part, *TABLES.cue, *TABLES.harmless)
MESSAGES = [
    *(message for row in ROWS for message in row.messages),
    *TABLES.cuda,
    *TABLES.nvml,
]


def test_each_message_is_one_wording_that_matches_its_example_and_has_a_source():
    for message in MESSAGES:
        assert alternatives(message.pattern) == [message.pattern]
        assert says(message.pattern, message.example), message
        assert len(message.source) > 5 and not re.search("public repository|with another", message.source), message


def test_an_example_from_a_kept_report_stands_in_it():
    lines = (line for path in (FIXTURES / "logs").rglob("*.jsonl") for line in path.read_text("utf-8").splitlines())
    reports = {case["id"]: case["input"] for case in map(json.loads, lines)}
    cited = [(each, match[1]) for each in MESSAGES if (match := re.fullmatch(r"public report (\S+)", each.source))]
    assert len(cited) > 50
    for message, name in cited:
        assert says(message.pattern, reports[name]), message


@pytest.mark.parametrize("sign", TABLES.sign, ids=lambda sign: sign.id)
def test_the_reader_sees_each_sign_in_its_own_examples(sign):
    for message in sign.messages:
        ((evidence,),) = read_log([message.example + "\n"]).reports
        assert sign in [seen.sign for seen in evidence.signs], message


@pytest.mark.parametrize("sign", TABLES.wording, ids=lambda sign: sign.id)
def test_each_wording_is_the_first_to_fit_its_own_examples(sign):
    for message in sign.messages:
        ((evidence,),) = read_log([f"error: {message.example}\n"]).reports
        assert evidence.signs and sign in [seen.sign for seen in evidence.signs], message


def test_topics_and_advice_exist():
    narrowed = [case.narrow(sign) for sign in TABLES.sign for case in sign.cases]
    assert {sign.topic for sign in (*TABLES.sign, *narrowed)} <= {None, *TOPICS}
    assert {sign.topic for sign in TABLES.wording} == {"wording"}
    advised = (*TABLES.sign, *TABLES.wording, *TABLES.part, *narrowed)
    assert {row.advice or row.id for row in advised} <= table().entries.keys()


def test_the_mask_for_secrets_changes_no_advice_and_no_summary():
    entries = table().entries
    texts = {text for variants in entries.values() for text in variants.values()}
    values = dict.fromkeys({name.lower() for text in texts for name in BLANK.findall(text)} - entries.keys(), "X")
    for app in (None, *get_args(App)):
        for system in ("linux", "windows", "macos"):
            evidence = Evidence(machine=Snapshot(host=Host(platform=f"{system}-x86_64")), run=Run(app=app))
            texts |= {word(f"{{{name}}}", evidence, values) for name in entries}
    narrowed = [case.narrow(sign) for sign in TABLES.sign for case in sign.cases]
    texts |= {row.summary for row in (*TABLES.sign, *TABLES.wording, *TABLES.part, *narrowed)}
    texts |= {text for cause in table().causes.values() for text in (cause.words, cause.decide)}
    assert [text for text in texts if without_secrets(text) != text] == []


def test_a_sign_that_speaks_of_an_app_is_marked_as_its():
    for sign in (*TABLES.sign, *TABLES.wording):
        named = [app for app in get_args(Product) if re.search(app.replace("-", " "), sign.summary, re.I)]
        assert sign.app in (named or [None]), sign.summary


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("blahblahblahblahblahblahblahblahblahblahblahblah", True),
        ("It is the the the the best", True),
        ("▅" * 30, True),
        ("=" * 80, False),
        ("." * 90, False),
        ("100%|" + "█" * 60 + "| 4/4", False),
        ("0x" + "00" * 32, False),
        ("token: " + "x" * 40, False),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3", False),
    ],
)
def test_noise_is_told_from_rules_bars_and_dumps(line, expected):
    assert is_noise(line) is expected


@pytest.mark.parametrize(
    ("answer", "broken"),
    [
        (f"A googol is {10**100}.", False),
        (f"In binary: {2**63:b}, a one and 63 zeros", False),
        (f"It is {2**64 - 1:b}.", False),
        ("1" * 64, True),
        ("1" + "0" * 100, True),
        ("0" * 64, True),
    ],
)
def test_a_round_number_is_no_stuck_digit(answer, broken):
    assert is_broken_answer(answer) is broken
