"""The top of the report: what is served now, on which evidence, and what needs a person."""

from collections.abc import Sequence
from typing import NamedTuple

from safro.assignment import PRODUCTION
from safro.lake.promotion_state import PromotionEvent, PromotionState
from safro.statistics.metrics import ACTIVE_DAYS, SATISFACTION, get_feedback_metrics
from safro_pipeline.report.blocks import (
    Finding,
    ReportBlock,
    ReportTable,
    Tone,
    format_interval,
)
from safro_pipeline.report.guardrails import CHECK_HEADER, format_check
from safro_pipeline.report.summary import build_change_table, build_headline
from safro_pipeline.rollout.evidence import RolloutEvidence
from safro_pipeline.run_record import Run
from safro_pipeline.steps.status import LakeStatus

_WITHDRAWAL_TONES: dict[str, Tone] = {
    "rollback": "bad",
    "auto_rollback": "bad",
    "abort": "bad",
    "retire": "unsure",
}


class Overview(NamedTuple):
    headline: Finding
    blocks: Sequence[ReportBlock]


def build_overview(
    status: LakeStatus, state: PromotionState, runs: list[Run], evidence: list[RolloutEvidence]
) -> Overview:
    """Return the overview of a lake with scores. `runs` are oldest first, `evidence` newest."""
    evaluated = {run.run_id: run for run in runs if run.evaluation}
    headline, run_id = _choose_subject(status, state, evaluated)
    blocks: list[ReportBlock] = [_describe_serving(status)]
    if status.last_change:
        blocks.append(f"Last change ({status.serving_since:%Y-%m-%d}): {status.last_change}.")
    # What users did outranks the off-policy estimate that came before it.
    tests = {
        test.arm: test
        for test in reversed(evidence)
        if test.model == run_id and SATISFACTION.name in test.assessments[-1].metrics
    }
    if tests:
        blocks += map(_build_test_table, tests.values())
    elif (run := evaluated.get(run_id or "")) and (evaluation := run.evaluation):
        blocks += [
            f"Run {run_id} has no online result. This estimate is from the log through "
            f"{run.through}.",
            build_change_table(evaluation),
            " ".join([evaluation.reason, *evaluation.blockers]),
        ]
    return Overview(headline, blocks)


def _choose_subject(
    status: LakeStatus, state: PromotionState, evaluated: dict[str, Run]
) -> tuple[Finding, str | None]:
    """Return the headline, and the id of the run whose evidence supports it."""
    if run_id := status.canary:
        share = _format_share(status.serving[run_id])
        return Finding("unsure", f"Run {run_id} is being tested on {share}."), run_id
    events = [event for event in state.changes if event.how not in ("lift", "holdback")]
    if events and (tone := _WITHDRAWAL_TONES.get(events[-1].how)):
        run_id = _find_withdrawn_model(events)
        if run_id is None or run_id in status.serving:
            return Finding(tone, "The production weights were rolled back."), None
        return Finding(tone, f"Run {run_id} was served and then withdrawn."), run_id
    if run_id := status.promoted:
        is_proved = any(e.how == "rollout" and e.run_id == run_id for e in events)
        offline = build_headline(evaluated[run_id]).tone if run_id in evaluated else "unsure"
        text = f"Run {run_id} serves {_format_share(status.serving[run_id])}."
        return Finding("good" if is_proved else offline, text), run_id
    if run_id := status.newest_evaluated:
        verdict = build_headline(evaluated[run_id])
        return Finding(verdict.tone, f"No model is served. {verdict.text}"), run_id
    return Finding("unsure", "No model is served, and none has been evaluated."), None


def _find_withdrawn_model(events: list[PromotionEvent]) -> str | None:
    """Return the canary that the last event names, or else the model promoted before it."""
    if events[-1].how in ("abort", "retire"):
        return events[-1].run_id
    previous = events[-2]
    return previous.allocation.default_model if previous.allocation else previous.run_id


def _describe_serving(status: LakeStatus) -> str:
    weights = ", ".join(f"{name} {value:.3g}" for name, value in status.production_weights.items())
    titles = {PRODUCTION: f"the production weights ({weights or 'not named yet'})"}
    parts = (
        f"{titles.get(model, f'run {model}')} to {_format_share(share)}"
        for model, share in status.serving.items()
    )
    return f"Served now: {'; '.join(parts)}."


def _build_test_table(test: RolloutEvidence) -> ReportTable:
    first, latest = test.assessments[0], test.assessments[-1]
    rules = {metric: [""] * len(CHECK_HEADER) for metric in (SATISFACTION, ACTIVE_DAYS)} | {
        get_feedback_metrics(name).per_search: format_check(latest.guardrails.get(name))
        for name in latest.objectives
    }
    rows = [
        [metric.title, format_interval(effect.relative, "+z.1%"), *rule]
        for metric, rule in rules.items()
        if (effect := latest.metrics.get(metric.name))
    ]
    caption = (
        f"{test.arm.capitalize()} test of {test.model} against {test.baseline}, "
        f"{first.day} to {latest.day}"
    )
    return ReportTable(caption, ["Metric", "Change (95% interval)", *CHECK_HEADER], rows)


def _format_share(share: float) -> str:
    return "all users" if share == 1 else f"{100 * share:.3g}% of users"
