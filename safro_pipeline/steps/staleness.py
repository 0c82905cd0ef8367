"""The staleness monitor: whether the served models still suit the users of the newest days.

It rests on a fitted model, and has no error guarantee, so its steps can be undone.
"""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import date, timedelta

from pydantic import BaseModel

from safro.bundle import Bundle
from safro.digest import digest_values
from safro.feedback_settings import get_direction
from safro.lake import storage
from safro.lake.records import read_record
from safro_pipeline.context import StepContext
from safro_pipeline.progress import log_step
from safro_pipeline.rollout.evidence import EVIDENCE_DIRECTORY
from safro_pipeline.run_record import Run, RunRegistry
from safro_pipeline.settings import Settings
from safro_pipeline.steps.examples import publish_examples
from safro_pipeline.steps.production import require_deployed_formula
from safro_pipeline.steps.promotion import edit_promotion_state
from safro_pipeline.steps.runs import create_training_context
from training.evaluation.records import RecentScore

logger = logging.getLogger(__name__)

_MONITOR_FORMAT = 3
_MIN_SEARCHES, _MAX_DAYS = 20_000, 28  # of the recent days
_MIN_UNSEEN_DAYS = 3  # a model that was trained on the other recent days agrees with them
_MIN_GAIN_SHARE = 0.5  # of the gain that a model's own evaluation predicted
_MIN_LOST_GAIN = 0.005  # a smaller difference between two reward models is noise


class MonitorRecord(BaseModel):
    """rollouts/monitor.json: the last scores, which are reused while their inputs stand."""

    format_version: int = _MONITOR_FORMAT
    source: str
    first_day: date
    scores: dict[str, RecentScore]  # by run id


def withdraw_stale_models(context: StepContext) -> None:
    """Score the promoted model and the canary on the recent days, and withdraw a stale one."""
    day_count, runs = context.settings.rollout.monitor_days, _list_monitored_runs(context)
    labelled_counts = {day: stats.labelled for day, stats in context.manifest.days.items()}
    if not (runs and find_first_recent_day(labelled_counts, day_count)):
        return
    require_deployed_formula(context)
    with context.lock_lake():
        publish_examples(context)
    # A labelled search is no example if it lacks candidates, or precedes a rescaling.
    counts = {day: each.example_count for day, each in context.manifest.example_days.items()}
    if not (first_day := find_first_recent_day(counts, day_count)):
        return
    scores = _get_scores(context, runs, first_day)
    with edit_promotion_state(context) as editor:
        for run in runs:
            if not (problem := describe_staleness(run, scores[run.run_id], context.settings)):
                continue
            reason = f"a model of the days since {first_day} predicts that {problem}"
            if run.run_id == (editor.state.promoted or editor.state.canary):
                editor.withdraw_stale_models(first_day, reason)
            elif run.run_id == editor.state.canary:
                editor.end_canary("stale", reason)


def find_first_recent_day(search_counts: Mapping[date, int], day_count: int) -> date | None:
    """Return the first of the newest `day_count` days with searches, or of more if they have few.

    Return None if `day_count` is 0, or if the log is too small for the monitor.
    """
    days = sorted((day for day, count in search_counts.items() if count), reverse=True)
    search_count = 0
    for index, day in enumerate(days[: max(day_count, _MAX_DAYS)] if day_count else (), start=1):
        search_count += search_counts[day]
        if index >= day_count and search_count >= _MIN_SEARCHES:
            return day
    return None


def describe_staleness(run: Run, score: RecentScore, settings: Settings) -> str | None:
    """Return why `score` shows that `run` is stale, or None."""
    evaluation = run.evaluation
    expected = (
        (evaluation.predicted_gain or 0) + (evaluation.incumbent_gain or 0) if evaluation else 0
    )
    if score.gain < min(_MIN_GAIN_SHARE * expected, expected - _MIN_LOST_GAIN):
        return f"it changes satisfaction by {score.gain:+.3f}, where {expected:+.3f} was expected"
    for name, change in score.changes.items():
        limit = settings.guardrails.get_limit(name)
        if limit < 1 and (change * get_direction(settings.feedback, name)).high < -limit:
            return f"it changes {name} by {change.value:+.1%}, past its limit of {limit:.1%}"
    return None


def _list_monitored_runs(context: StepContext) -> list[Run]:
    """Return the served runs that the recent days can test, the promoted one first."""
    state, manifest = context.promotion_state, context.manifest
    assert manifest.through is not None
    run_ids = [
        each for each in (state.promoted, state.canary) if each and each not in state.stale_run_ids
    ]
    runs = map(
        RunRegistry(context.lake.location).get_trained_run, run_ids if state.production else ()
    )
    return [
        run
        for run in runs
        if manifest.through - run.through >= timedelta(days=_MIN_UNSEEN_DAYS)
        and set(run.settings.fusion.objectives) <= set(context.settings.fusion.objectives)
    ]


def _get_scores(context: StepContext, runs: list[Run], first_day: date) -> dict[str, RecentScore]:
    lake, run_ids = context.lake, [run.run_id for run in runs]
    location = lake.get_path(EVIDENCE_DIRECTORY, "monitor.json")
    source = digest_values(context.manifest.examples_source, first_day, context.settings.fusion)
    stored = read_record(MonitorRecord, location, _MONITOR_FORMAT)
    if stored and stored.source == source and stored.scores.keys() >= set(run_ids):
        return stored.scores

    from training.evaluation.recent_days import score_policies

    with log_step(f"Scoring the served models on the days since {first_day}"):
        training_context = create_training_context(context, 0)
        examples = training_context.examples.select_days(first_day).merge_splits()
        policies = {each: Bundle.read(lake.registry.get_bundle_path(each)) for each in run_ids}
        scores = score_policies(replace(training_context, examples=examples), policies)
    record = MonitorRecord(source=source, first_day=first_day, scores=scores)
    storage.write_bytes(location, record.model_dump_json().encode())
    for run_id, score in scores.items():
        changes = "".join(f", {name} {each.value:+.1%}" for name, each in score.changes.items())
        logger.info(f"  {run_id}: satisfaction {score.gain:+.3f}{changes}.")
    return scores
