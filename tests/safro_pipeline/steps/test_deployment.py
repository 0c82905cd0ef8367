"""Only the deployment commands change what is served, and safety settings outlive their command."""

import json
import random
import shlex
import shutil
import sys
from datetime import UTC, datetime, timedelta

import pytest

from etl.tables.lake import Lake
from safro import Ranker
from safro_pipeline.stored_settings import read_stored_settings
from tests.support.copied_runs import copy_run
from tests.support.logs import get_time, read_table, write_csv

LOGGED, OTHER = [0.4, 0.2, 0.2, 0.2], [0.1, 0.1, 0.7, 0.1]
SAFE_CONFIG = """
[guardrails]
limits = { click = 0.01 }
[rollout]
approval = "manual"
[retention]
run_count = 100
"""


@pytest.fixture
def lake(trained_lake, tmp_path):
    """A copy of `trained_lake` that serves the production weights, which were inferred."""
    lake = shutil.copytree(trained_lake, tmp_path / "lake")
    (lake / "promotion.json").unlink()
    return lake


@pytest.fixture
def safro(cli, lake):
    def run_command(*arguments, code=0):
        result = cli(*arguments, "--lake", lake)
        assert code in (None, result.code), result.stderr
        return result

    return run_command


@pytest.fixture
def write_config(tmp_path):
    def write_file(text, name="safro.toml"):
        (tmp_path / name).write_text(text)
        return f"--config={tmp_path / name}"

    return write_file


@pytest.fixture
def read_alerts(tmp_path, monkeypatch):
    path = tmp_path / "alerts.txt"
    script = f"import sys; print(sys.argv[1], file=open({str(path)!r}, 'a'))"
    monkeypatch.setenv("SAFRO_ALERT", shlex.join([sys.executable, "-c", script]))
    return lambda: path.read_text().splitlines() if path.exists() else []


def read_status(safro):
    return json.loads(safro("status", "--json").stdout)


def get_production_weights(lake):
    return Ranker.load(lake, "production").rank("q", []).weights.tolist()


def sample_decisions(lake):
    """Return all that a newly loaded Ranker decides for 60 users, exploration included."""
    ranker, rng = Ranker.load(lake, seed=0), random.Random(0)
    scores = [[rng.random() for _ in range(4)] for _ in range(8)]
    decisions = [ranker.rank("q", scores, explore=0.5, user_id=f"u{n}") for n in range(60)]
    return [
        (d.model, d.rollout, d.weights.tolist(), d.order.tolist(), d.propensity) for d in decisions
    ]


def test_promoted_weights_get_an_allocation_and_rollback_restores_them(safro, lake):
    safro("promote", "--weights", "0.1,0.1,0.7,0.1")
    promoted = read_status(safro)
    assert get_production_weights(lake) == list(promoted["production_weights"].values()) == OTHER
    assert Ranker.load(lake).rank("q", [], user_id="u").rollout == promoted["allocation_id"]
    safro("rollback")
    assert get_production_weights(lake) == LOGGED
    assert read_status(safro)["allocation_id"] not in (None, promoted["allocation_id"])
    safro("rollback", code=2)


def test_rollback_undoes_models_and_weights_in_reverse_order(safro, lake):
    copy_run(lake, lake, "second")
    states = []
    for arguments in (["first"], ["--weights=0.1,0.1,0.7,0.1"], ["second"]):
        states.append((read_status(safro)["promoted"], get_production_weights(lake)))
        safro("promote", *arguments)
    for expected in reversed(states):
        safro("rollback")
        assert (read_status(safro)["promoted"], get_production_weights(lake)) == expected


@pytest.mark.parametrize(
    "weights", ["1,2,3", "0,0,0,0", "nan,1,1,1", "click=1,absent=1", "click=1,click=2", "click=1"]
)
def test_promote_refuses_invalid_weights(safro, lake, weights):
    safro("promote", f"--weights={weights}", code=2)
    assert not (lake / "promotion.json").exists()


@pytest.mark.parametrize("command", ["label", "train"])
@pytest.mark.parametrize(
    "change", [f"production_weights = {OTHER}", 'transforms = { click = "linear" }']
)
def test_config_cannot_change_named_weights(safro, write_config, command, change):
    safro("label", "--set", f"fusion.production_weights={LOGGED}")
    result = safro(command, write_config(f"[fusion]\n{change}"), code=2)
    assert "safro promote --weights" in result.stderr


def test_promote_deploys_the_fusion_of_its_config(safro, lake, write_config):
    config = write_config(f"[fusion]\nproduction_weights = {OTHER}\nscales = {{ click = 2 }}")
    safro("promote", "--weights=0.1,0.1,0.7,0.1", config)
    assert Lake(lake).registry.read_promotion_state().production.scales == {"click": 2}
    safro("label", config)
    safro("rollback")
    safro("label")  # the stored scales follow the rollback
    safro("label", config, code=2)


def test_naming_corrects_inferred_weights_once(safro, lake):
    safro("label", "--set", f"fusion.production_weights={OTHER}")
    assert get_production_weights(lake) == OTHER
    safro("label", "--set", f"fusion.production_weights={LOGGED}", code=2)


def test_run_evaluated_against_other_weights_is_not_promoted(safro, lake):
    copy_run(lake, lake, "second")
    safro("promote", "--weights=0.1,0.1,0.7,0.1")
    result = safro("train", "--step=promote", "--run-id=second")
    assert "other production weights" in result.stderr
    assert read_status(safro)["promoted"] is None


def test_stored_approval_applies_without_config(safro, lake, write_config, read_alerts):
    assert "rollout.approval" in safro("label", write_config(SAFE_CONFIG)).stderr
    copy_run(lake, lake, "second")
    assert "awaiting approval" in safro("train", "--step=promote", "--run-id=second").stdout
    status = read_status(safro)
    assert (status["promoted"], status["awaiting_approval"]) == (None, "second")
    assert status["settings"]["guardrails.limits.click"] == 0.01
    assert "safro promote" in status["next_step"]
    assert 'approval = "manual"' in safro("status").stdout
    assert ["second" in alert for alert in read_alerts()] == [True]


def test_loosening_is_printed_and_recorded(safro, lake, write_config):
    assert "Loosened" not in safro("rollout", write_config(SAFE_CONFIG)).stderr
    assert "Loosened rollout.approval" in safro("rollout", "--set=rollout.approval=auto").stderr
    assert read_status(safro)["settings"]["rollout.approval"] == "manual"
    safro("vacuum", write_config("guardrails.limits.click = 0.5\nquality.min_change = 0.05"))
    changes = read_stored_settings(Lake(lake)).changes
    assert [(change.key, change.is_stored) for change in changes if change.is_looser] == [
        ("rollout.approval", False),
        ("guardrails.limits.click", True),
    ]
    assert "guardrails.limits.click from 0.01 to 0.5" in read_status(safro)["last_loosening"]


def test_trials_and_reading_commands_store_no_setting(safro, lake, write_config):
    for command in ("status", "models", "train --no-promote --step=evaluate --run-id=first"):
        safro(*command.split(), write_config("rollout.approval = 'manual'", "trial.toml"))
    safro("label", "absent.csv", write_config(SAFE_CONFIG), code=2)
    assert read_stored_settings(Lake(lake)).values == {}


def test_anonymous_ids_apply_on_later_nights(cli, tmp_path):
    lake, options = tmp_path / "lake", ["--set=labels.related=lexical"]
    for day, setting in enumerate([['--set=input.anonymous_ids=["kiosk"]'], []]):
        rows = [(user, get_time(day), "tea") for user in ("guest", "kiosk", "ann")]
        log = write_csv(tmp_path / f"{day}.csv", rows)
        assert cli("label", log, "--lake", lake, *options, *setting).code == 0
    users = sorted(row["user_id"] for row in read_table(lake, "events"))
    assert users == ["ann", "ann", "guest", "guest"]


def test_promotion_abort_and_rollback_each_send_one_alert(safro, lake, read_alerts):
    copy_run(lake, lake, "second")
    for command in ("promote first", "promote second --canary", "rollback --canary", "rollback"):
        safro(*command.split())
    assert [alert.split(": ")[1] for alert in read_alerts()] == [
        *("promoted by hand first", "aborted the canary second"),
        "rolled back by hand to production",
    ]


def test_failing_alert_command_does_not_fail_a_rollback(safro, monkeypatch):
    safro("promote", "first")
    monkeypatch.setenv("SAFRO_ALERT", "false secret")
    result = safro("rollback")
    assert "SAFRO_ALERT failed" in result.stderr
    assert "secret" not in result.stderr


def test_withdrawn_and_pinned_runs_outlive_the_run_count(safro, lake, write_config):
    registry = Lake(lake).registry
    for run_id in ("pinned", "unused", "newest"):
        copy_run(lake, lake, run_id)
    safro("promote", "first")
    safro("rollback")
    safro("rollout", write_config("[retention]\nrun_count = 1\npinned_runs = ['pinned']"))
    for age_days, expected in [(29, ["first"]), (31, [])]:
        state = registry.read_promotion_state()
        for change in state.changes:
            change.at = datetime.now(UTC) - timedelta(days=age_days)
        registry.save_promotion_state(state)
        safro("vacuum", "--min-files=1000")
        assert [run.run_id for run in registry.list_runs()] == [*expected, "pinned", "newest"]


DEPLOYING_COMMANDS = (
    *("promote first", "promote second", "promote second --canary", "rollout"),
    *("promote --weights=0.1,0.1,0.7,0.1", "promote --weights=0.4,0.2,0.2,0.2"),
    *("rollback", "rollback --canary", "rollback --lift", "train --step=promote --run-id=second"),
)
QUICK_COMMANDS = (
    *("label", "status", "models", "vacuum --min-files=1000", "export user_days"),
    "train --step=evaluate --run-id=first --no-promote",
)
SLOW_COMMANDS = (
    *("label {log}", "label {log} --dry-run", "label --restate", "check --days=1", "report"),
    *("train --no-promote", "train --step=examples --run-id=new{index}", "vacuum --keep-days=0"),
    *("evaluate --weights=0.1,0.1,0.7,0.1", "forget --users={users}", "study", "suite labels"),
    "compare --only=production --seeds=1",
)
CONFIGS = (
    *("", SAFE_CONFIG, f"fusion.production_weights = {OTHER}", "fusion.steps = 4"),
    *("fusion.objectives = ['click', 'relevance']", "fusion.transforms.click = 'linear'"),
    "retention.run_count = 1\nrollout.holdback_share = 0.4\nrollout.canary_share = 0.4",
)


@pytest.mark.parametrize(
    ("seed", "commands"),
    [
        *((seed, QUICK_COMMANDS * 5) for seed in range(3)),
        *(pytest.param(seed, SLOW_COMMANDS, marks=pytest.mark.slow) for seed in range(3)),
    ],
    ids=[f"{speed}-{seed}" for speed in ("quick", "slow") for seed in range(3)],
)
def test_only_deployment_commands_change_decisions(
    safro, cli, lake, tmp_path, write_config, seed, commands
):
    """Every change that a deployment command makes is also recorded, with a new allocation."""
    rng, registry = random.Random(seed), Lake(lake).registry
    paths = {"log": tmp_path / "log", "users": tmp_path / "users.txt"}
    if commands == SLOW_COMMANDS:
        paths["users"].write_text("u0000007")
        other_weights = "--set=fusion.production_weights=[0.1,0.7,0.1,0.1]"
        options = ["--users=2500", "--days=13", "--seed=9", other_weights]
        assert cli("simulate", paths["log"], *options).code == 0
    copy_run(lake, lake, "second")
    safro("label", "--set", f"fusion.production_weights={LOGGED}")
    sequence = [*commands, *DEPLOYING_COMMANDS]
    rng.shuffle(sequence)
    decisions, change_count = sample_decisions(lake), 0
    for index, command in enumerate(sequence):
        before, previous = registry.read_promotion_state(), decisions
        config = rng.choice([rng.choice(CONFIGS), ""])
        if "--weights" in command and "objectives" in config:
            config = ""
        safro(*command.format(index=index, **paths).split(), write_config(config), code=None)
        after, decisions = registry.read_promotion_state(), sample_decisions(lake)
        if command not in DEPLOYING_COMMANDS:
            assert (after, decisions) == (before, previous), (command, config)
        elif decisions != previous:
            change_count += 1
            assert after.changes[-1].reason
            assert after.changes[-1].allocation == after.allocation != before.allocation
    assert change_count
