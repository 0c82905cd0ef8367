"""`safro rollout` and `safro run` on logs in which a model loses clicks."""

import json
import logging
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest

from etl.settings import USUAL_OBJECTIVES
from etl.tables.lake import Lake
from safro_pipeline.context import StepContext
from safro_pipeline.rollout.admission import admit_challenger
from safro_pipeline.rollout.evidence import find_evidence
from safro_pipeline.steps.promotion import edit_promotion_state, roll_back
from safro_pipeline.steps.rollout import advance_rollout
from tests.support.copied_runs import copy_run
from tests.support.manual import read_code_blocks
from tests.support.search_logs import create_labelled_lake, generate_poisson_log, get_day

USERS, BEFORE, DURING = 600, 3, 4


def create_log(first_day, day_count):
    rates = np.zeros((USERS, first_day + day_count))
    rates[:, first_day:] = 3
    searches = generate_poisson_log(rates, np.random.default_rng(first_day))
    scores = {f"score_{objective}": 0.5 for objective in USUAL_OBJECTIVES}
    return searches.assign(item_id="a", position=1, click=1, **scores)


@pytest.fixture(scope="module")
def base_lake(cli, tmp_path_factory):
    weights = f"fusion.production_weights={[1 / len(USUAL_OBJECTIVES)] * len(USUAL_OBJECTIVES)}"
    directory = tmp_path_factory.mktemp("rollout")
    return create_labelled_lake(cli, directory, create_log(0, BEFORE), BEFORE, "--set", weights)


@pytest.fixture
def lake(base_lake, format_1, tmp_path):
    copy = shutil.copytree(base_lake, tmp_path / "lake")
    copy_run(format_1 / "lake", copy, "new")
    return copy


def serve_days(
    cli,
    lake,
    click_rate,
    command="label",
    follows_assignment=True,
    is_last_day_thin=False,
    helps=False,
):
    """Log DURING days under the allocation, in which "new" has `click_rate`, and run `command`.

    If it `helps`, every search that another model serves is reformulated.
    """
    allocation = Lake(lake).registry.read_promotion_state().allocation
    log = create_log(BEFORE, DURING).assign(rollout=allocation.allocation_id)
    through = get_day(BEFORE + DURING - 1)
    if is_last_day_thin:
        log = log[(log.ts.dt.date < through) | (log.user_id < "00030")].copy()
    hashed_ids = log.user_id if follows_assignment else "cookie" + log.user_id
    log["model"] = hashed_ids.map(allocation.assign_model)
    is_lost = (log.model == "new") & (np.random.default_rng(0).random(len(log)) > click_rate)
    rows, failed = log.assign(click=1 - is_lost), log[(log.model != "new") & helps]
    retries = failed.assign(
        ts=failed.ts + np.timedelta64(20, "s"), query=failed["query"] + " x", click=0
    )
    pd.concat([rows, retries]).to_parquet(lake.parent / "next.parquet", coerce_timestamps="us")
    return log, cli(command, lake.parent / "next.parquet", "--lake", lake, "--through", through)


def read_state(lake):
    return Lake(lake).registry.read_promotion_state()


def test_canary_that_loses_clicks_is_aborted(cli, lake):
    assert cli("promote", "new", "--canary", "--lake", lake).code == 0
    salt = read_state(lake).allocation.arms[0].salt
    log, _ = serve_days(cli, lake, click_rate=0.8)
    assert cli("rollout", "--lake", lake).code == 0
    assert (read_state(lake).canary, read_state(lake).changes[-1].how) == (None, "abort")
    evidence = find_evidence(Lake(lake), salt)
    assert evidence.user_counts == log.groupby("model").user_id.nunique().to_dict()
    assert (evidence.compliance, len(evidence.assessments)) == (1, DURING)
    clicks = evidence.assessments[-1].metrics["click_per_search"]
    assert (clicks.control, clicks.treatment) == pytest.approx((1, 0.8), abs=0.04)
    assert cli("report", "--lake", lake).code == 0
    assert "click per search" in (lake / "report.html").read_text()


def test_canary_is_also_compared_with_the_holdback(cli, lake, format_1):
    copy_run(format_1 / "lake", lake, "old")
    assert cli("promote", "old", "--lake", lake).code == 0
    assert cli("promote", "new", "--canary", "--lake", lake).code == 0
    salt = read_state(lake).allocation.arms[0].salt
    log, _ = serve_days(cli, lake, click_rate=0.7)
    assert "against the production weights, click" in cli("rollout", "--lake", lake).stdout
    user_counts = log.groupby("model").user_id.nunique().drop("old").to_dict()
    assert find_evidence(Lake(lake), salt).canary.user_counts == user_counts
    assert (read_state(lake).promoted, read_state(lake).canary) == ("old", None)
    assert cli("report", "--lake", lake).code == 0
    assert "new against production" in (lake / "report.html").read_text()


def test_run_rolls_back_although_the_check_fails(cli, lake):
    assert cli("promote", "new", "--lake", lake).code == 0
    _, result = serve_days(cli, lake, click_rate=0.8, command="run", is_last_day_thin=True)
    status = json.loads(cli("status", "--lake", lake, "--json").stdout)
    assert (result.code, status["last_check"]["success"]) == (3, False)
    assert (status["promoted"], status["serving"]) == (None, {"production": 1})
    assert (lake / "report.html").exists()


def test_canary_is_not_ramped_if_servers_hash_another_id(cli, lake):
    cli("promote", "new", "--canary", "--lake", lake)
    before = read_state(lake)
    serve_days(cli, lake, click_rate=1, follows_assignment=False)
    result = cli("rollout", "--lake", lake)
    assert (result.code, read_state(lake)) == (0, before)
    assert "rollout.min_compliance" in result.stderr
    assert find_evidence(Lake(lake), before.allocation.arms[0].salt).compliance < 0.3


def test_rollback_during_the_analysis_is_not_overwritten(cli, lake):
    cli("promote", "new", "--canary", "--lake", lake)
    serve_days(cli, lake, click_rate=1)
    raced = shutil.copytree(lake, lake.parent / "raced")
    cli("rollout", "--lake", lake)
    assert read_state(lake).changes[-1].how == "ramp"

    class RollbackHandler(logging.Handler):
        """Rolls back when the analysis logs that it starts."""

        def emit(self, record):
            if read_state(raced).canary:
                roll_back(StepContext(Lake(raced)))

    logger, handler = logging.getLogger("safro_pipeline"), RollbackHandler()
    logger.addHandler(handler)
    try:
        advance_rollout(StepContext(Lake(raced)))
    finally:
        logger.removeHandler(handler)
    assert [change.how for change in read_state(raced).changes[1:]] == ["canary", "abort"]


def run_runbook_block(cli, lake, title, index, config=""):
    """Run the commands of a section's `index`-th block, and return all that they print."""
    (config_path := lake.parent / "safro.toml").write_text(config)
    values, output = {"lake": lake, "RUN": "new"}, ""
    for line in read_code_blocks("runbook.md", "sh", title)[index].splitlines():
        _, *words = shlex.split(line, comments=True)
        result = cli(*(values.get(word, word) for word in words), "--config", config_path)
        assert result.code == 0, result.stderr
        output += result.stdout + result.stderr
    return output


def test_runbook_for_a_running_canary(cli, lake):
    cli("promote", "new", "--canary", "--lake", lake)
    serve_days(cli, lake, click_rate=1)
    assert "ramped the canary new" in run_runbook_block(cli, lake, "A canary is running", 0)
    run_runbook_block(cli, lake, "A canary is running", 1)
    assert (read_state(lake).canary, read_state(lake).held) == (None, False)


def test_runbook_for_an_approval(cli, lake):
    title, config = "A model awaits approval", '[rollout]\napproval = "manual"\nmin_days = 3\n'
    with edit_promotion_state(
        StepContext(Lake(lake), {"rollout": {"approval": "manual"}})
    ) as editor:
        admit_challenger(editor, Lake(lake).read_manifest(), "new", is_proved=False)
    assert read_state(lake).allocation is None
    run_runbook_block(cli, lake, title, 0, config)
    serve_days(cli, lake, click_rate=1, helps=True)
    assert "awaits `safro promote`" in run_runbook_block(
        cli, lake, "A canary is running", 0, config
    )
    assert (read_state(lake).promoted, read_state(lake).awaiting_approval) == (None, "new")
    run_runbook_block(cli, lake, title, 1, config)
    assert (read_state(lake).promoted, read_state(lake).canary) == ("new", None)


def test_runbook_for_an_automatic_rollback(cli, lake):
    title, config = "A model was rolled back automatically", "guardrails.limits = { click = 0.3 }"
    cli("promote", "new", "--lake", lake)
    serve_days(cli, lake, click_rate=0.8)
    assert "rolled back to" in cli("rollout", "--lake", lake).stdout
    assert "click_per_search" in run_runbook_block(cli, lake, title, 0)
    run_runbook_block(cli, lake, title, 1, config)
    assert read_state(lake).promoted == "new"
