"""`bench`, `tune`, and the trial of an update. Where speeds decide, they are made to order and not timed."""

import contextlib
import dataclasses
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from doctor.console.flow_view import PlainView
from doctor.flow.proving import Proven
from doctor.flow.speed import trials
from doctor.flow.speed.search import Search
from doctor.flow.speed.tune import Tuning, run_tune
from doctor.flow.update import run_update
from engine.adapters.llama_cpp import LlamaCpp
from engine.install.state import change_state, read_state
from engine.install.store import Store
from engine.measuring.timing import Load
from engine.models.gguf.local import local_model
from engine.models.memory.job import Build
from engine.models.memory.plan import plan
from engine.models.memory.settings import FITTED, Settings
from engine.proving import tiny
from feed.base.failures import Cancelled, Failure
from feed.base.files import home
from tests.engine.models import sparse
from tests.engine.models.test_settings import hopper
from tests.support.engines import preload
from tests.support.lab import stand_in_driver
from tests.support.ports import spare_port
from tests.support.stand_in_engine import USAGE, stand_in_package
from tests.support.timings import timing

TUNABLE = f"{USAGE} -b, --batch-size N -ub, --ubatch-size N"
STORY = ["Once", " upon", " a", " time", " there", " was"]


@pytest.fixture
def speeds(site, monkeypatch):
    """Call it with what gives a setup's (prompt speed, answer speed, text). It lists the setups that were tried."""
    for name, value in site.env.items():
        monkeypatch.setenv(name, str(value))
    tried = []

    def use(outcome):
        @contextlib.contextmanager
        def started(setup, view, deadline=None):
            tried.append(setup)
            prompt, answer, text = outcome(setup, len(tried))
            result = timing([prompt] * 3, [answer] * 3, [text] * 3)
            yield SimpleNamespace(
                plan=setup.estimate(),
                server=SimpleNamespace(launch=SimpleNamespace(usage=TUNABLE)),
                calibrate=lambda: Load(100, 64),
                time=lambda *_, **__: result,
                fill=lambda tokens, *_: tokens,
            )

        monkeypatch.setattr(trials, "started", started)
        return tried

    return use


def tune():
    return run_tune(PlainView(as_json=False), model=None, minutes=10, lossy=False, download=False)


def version_of(setup):
    return setup.proven.candidate.offer.package.version


def small_batches_win(setup, _):
    return (2000 if setup.settings.micro_batch == 1024 else 1000), 50, "".join(STORY)


def served_micro_batch(site):
    with site.started("serve") as server:
        server.report()
        server.stop(signal.SIGTERM)
    arguments = site.last_run["arguments"]
    return arguments[arguments.index("-ub") + 1]


def test_a_gain_is_kept_for_that_engine_and_card_alone(site, speeds):
    site.publish("1", ["sm_89", "sm_120"], usage=TUNABLE)
    site.install()
    speeds(small_batches_win)
    tuning = tune()
    assert (tuning.before.timing.prompt.median, tuning.after.timing.prompt.median) == (1000, 2000)
    assert served_micro_batch(site) == "1024"
    site.plug_in("RTX 5090")
    assert served_micro_batch(site) == "2048"
    site.plug_in("RTX 4090")
    assert site.run("tune", "--reset").json["changed"]
    assert served_micro_batch(site) == "2048"


@pytest.mark.parametrize(("answer", "kept"), [(49, 512), (45, 1024)])
def test_a_step_may_spend_what_was_won_but_not_what_the_user_had(site, speeds, answer, kept):
    site.publish("1", ["sm_89"], usage=TUNABLE)
    site.install()
    outcomes = {1024: (1000, 60), 512: (4000, answer)}
    speeds(lambda setup, _: (*outcomes.get(setup.settings.micro_batch, (1000, 50)), "".join(STORY)))
    assert tune().after.setup.settings.micro_batch == kept


def climbed(speeds, model, outcome):
    """The settings that are tried for a model of a real shape on a card with 12 GiB free."""

    @dataclasses.dataclass(frozen=True)
    class Planned:
        settings: Settings
        subject = ("install", "card")
        served = SimpleNamespace(name="model")
        deployment = SimpleNamespace(flags_of=lambda _: ())
        machine = SimpleNamespace(target=hopper(12, core_limit=16))
        adapter = SimpleNamespace(build=lambda *_: Build(), parse=LlamaCpp().parse)
        proven = Mock(runtime=SimpleNamespace(label="engine", adapter=adapter))

        def estimate(self):
            return plan(model, hopper(12), self.settings)

    tried = speeds(lambda setup, _: (*outcome(setup.settings), "".join(STORY)))
    Search.starting_from(Planned(Settings()), 600, PlainView(as_json=False)).climb(lossy=False)
    return [setup.settings for setup in tried[1:]]


def test_one_slot_is_tried_before_threads_and_the_first_count_is_not_tried_again(speeds, tmp_path):
    model = local_model(sparse.latent_30b(tmp_path / "model.gguf"))
    tried = climbed(speeds, model, lambda settings: (1000, 60 if settings.threads == 12 else 50))
    assert [each.threads for each in tried if each.threads][:2] == [12, 9] and tried[3] == Settings(slots=1)
    assert 16 not in {each.threads for each in tried}


def test_two_changes_that_gain_only_together_are_found(speeds, tmp_path):
    model, both = local_model(sparse.moe_30b(tmp_path / "model.gguf")), Settings(gpu_sampling=True, slots=1)
    tried = climbed(speeds, model, lambda settings: (1000, 60 if settings.merged(both) == settings else 50))
    assert tried[1:3] == [Settings(gpu_sampling=True), both] and tried[-1].merged(both) == tried[-1]


@pytest.mark.parametrize(("answer", "batches"), [(50, {1024}), (60, {1024, 4096})])
def test_a_batch_that_pushes_weights_off_the_gpu_is_tried_only_with_speed_to_spend(speeds, tmp_path, answer, batches):
    model = local_model(sparse.dense_32b(tmp_path / "model.gguf"))
    tried = climbed(speeds, model, lambda settings: (1000, answer if settings.slots == 1 else 50))
    assert {each.micro_batch for each in tried} - {None} == batches


def test_a_fitted_amount_is_reported_as_it_was_run():
    runtime = SimpleNamespace(adapter=LlamaCpp())
    setup = SimpleNamespace(settings=Settings(expert_cache_mib=FITTED), proven=SimpleNamespace(runtime=runtime))
    planned = SimpleNamespace(settings=Settings(context=8192, expert_cache_mib=9088))
    tuning = Tuning(None, SimpleNamespace(setup=setup, plan=planned, usage="--moe-cache-mib N"))
    assert (tuning.settings, tuning.flags) == (Settings(expert_cache_mib=9088), ["--moe-cache-mib", "9088"])


def wrong_when_faster(setup, _):
    return (2000, 50, "G" * 24) if setup.settings.micro_batch else (1000, 50, "".join(STORY))


def lucky_once(setup, count):
    return (2000 if count == 2 else 1000), 50, "".join(STORY)


def interrupted(setup, count):
    if count == 3:
        raise Cancelled
    return small_batches_win(setup, count)


def test_a_wrong_a_lucky_or_an_interrupted_search_changes_nothing(site, speeds, doctor_home):
    site.publish("1", usage=TUNABLE)
    site.install()
    before = (doctor_home / "state.json").read_bytes()
    for outcome in (wrong_when_faster, lucky_once):
        tried = speeds(outcome)
        assert not tune().changed and len(tried) > 1
        tried.clear()
    speeds(interrupted)
    with pytest.raises(Cancelled):
        tune()
    assert (doctor_home / "state.json").read_bytes() == before


def test_the_users_own_flags_are_not_searched(site, speeds):
    site.publish("1", usage=TUNABLE)
    site.install("--", "-ub", "512")
    tried = speeds(small_batches_win)
    tune()
    assert not any(setup.settings.micro_batch for setup in tried)


def test_an_update_is_held_to_the_old_speed_and_tune_goes_back_to_a_faster_build(site, speeds):
    site.publish("1", usage=TUNABLE)
    site.install()
    site.publish("2", usage=TUNABLE)
    speeds(lambda setup, _: (1000, 50 if version_of(setup) == "1" else 44, "".join(STORY)))
    with pytest.raises(Failure) as raised:
        run_update(PlainView(as_json=False), feed=None, dry_run=False)
    assert (raised.value.finding.id, site.versions) == ("engine.slower", ["1", None])
    assert run_update(PlainView(as_json=False), feed=None, dry_run=False, allow_slower=True)
    assert version_of(tune().after.setup) == "1"
    assert site.versions == ["1", "2"]


def test_tune_says_when_another_engine_wins_and_tries_none_that_an_added_model_rules_out(site, speeds, monkeypatch):
    def prove(candidates, machine, *_, **__):
        return Proven(machine.runtime(install, candidates[0]), candidates[0])

    site.publish("1", usage=TUNABLE)
    site.install()
    (install,) = Store(home()).installs()
    site.feed.publish(stand_in_package(site.scratch, "2", ["sm_89"]), engine="ollama", version="2")
    monkeypatch.setattr("doctor.flow.speed.tune.first_proven", prove)
    tried = speeds(lambda setup, _: (1000, 50 if version_of(setup) == "1" else 99, "".join(STORY)))
    alone = read_state(home())
    flagged = replace(alone.model, name="second", flags=("--temp", "0.6"))
    change_state(home(), lambda state: state.deploying(models=(alone.model, flagged)))
    monkeypatch.setattr("doctor.flow.speed.tune.require_router", lambda *_: "")
    run_tune(PlainView(as_json=False), download=True)
    assert set(map(version_of, tried)) == {"1"}
    change_state(home(), lambda _: alone)
    view = PlainView(as_json=False)
    run_tune(view, download=True)
    assert "engine.replaced" in [each.id for each in view.record.findings(None)]


def test_minutes_that_are_no_number_are_refused(cli):
    assert cli("tune", "--minutes", "nan").code == 2


def test_an_update_that_passes_the_proof_but_garbles_the_users_model_is_not_taken(site):
    site.publish("1", answer=STORY)
    site.install()
    site.publish("2", answer=["G"] * 24)
    assert (site.run("update").errors, site.versions) == (["engine.wrong-result"], ["1", None])


@pytest.mark.real
def test_bench_and_tune_on_a_real_engine(cli, tmp_path, doctor_home, tiny_model):
    preload("llama.cpp", doctor_home)
    no_gpu = stand_in_driver(tmp_path, [])
    setup = ("setup", "--engine", "llama.cpp", "--model", tiny_model, "--context", tiny.BATCH, "--yes", "--no-serve")
    assert cli(*setup, env=no_gpu).code == 0
    tuned = cli("tune", "--minutes", 0.001, "--json", env=no_gpu).json
    assert tuned["before"] == tuned["after"] and (tuned["settings"], tuned["changed"]) == ({}, False)
    assert (doctor_home / "logs/trial-llama.cpp.log").stat().st_size
    assert cli("logs", "--json").errors == ["server.none"]

    with cli.started("serve", "--port", spare_port(), "--json", env=no_gpu) as server:
        server.report()
        bench = cli("bench", "--runs", 2, "--json", env=no_gpu).json
        assert cli("tune", "--json", env=no_gpu).errors == ["state.busy"]
    assert 100 < bench["prompt_tokens"] < tiny.BATCH and bench["runs"] == 2
    for what in ("prompt", "answer"):
        low, high = bench["spread"][what]
        assert 0 < low <= bench[f"{what}_tokens_per_second"] <= high
