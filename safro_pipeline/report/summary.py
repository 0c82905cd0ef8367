"""What a challenger changes, worded once for the console, `safro models` and the report."""

from collections.abc import Sequence

from safro.statistics.guardrails import OffPolicyStatus
from safro_pipeline.report.blocks import (
    Finding,
    ReportBlock,
    ReportSection,
    ReportTable,
    format_interval,
    format_number,
)
from safro_pipeline.run_record import Run
from training.evaluation.records import (
    Evaluation,
    ExplorationAdvice,
    Guardrail,
    Verdict,
    WeightsEvaluation,
)

_HEADLINES: dict[Verdict, Finding] = {
    "better": Finding("good", "The new policy is better."),
    "worse": Finding("bad", "The new policy is worse."),
    "inconclusive": Finding("unsure", "We cannot yet tell whether the new policy is better."),
    "unverifiable": Finding("unsure", "This log cannot show whether the new policy is better."),
}
_STATUS_LABELS: dict[OffPolicyStatus, str] = {
    "passed": "within limit",
    "unproved": "not yet proved",
    "exceeded": "probably past limit",
    "broken": "past limit",
    "off": "no guardrail",
}


def build_headline(run: Run) -> Finding:
    """Return the verdict on `run` as a sentence. It is green only if the gate found no blocker."""
    evaluation = _get_evaluation(run)
    is_better = evaluation.verdict == "better"
    if evaluation.verdict == "worse":
        return _HEADLINES["worse"]
    if failed := list_guardrails(evaluation, "broken", "exceeded"):
        gain = "raises satisfaction, but " if is_better else ""
        return Finding("bad", f"The new policy {gain}fails its guardrail on {', '.join(failed)}.")
    if is_better and not evaluation.promotable:
        return Finding("unsure", "The new policy raises satisfaction, but did not pass the gate.")
    if is_better and run.data.observed and not evaluation.guardrails:
        return Finding(
            "unsure", "The new policy raises satisfaction. Its guardrails were not measured."
        )
    return _HEADLINES[evaluation.verdict]


def list_guardrails(evaluation: Evaluation, *statuses: OffPolicyStatus) -> list[str]:
    """Return the names of the metrics whose guardrail has one of `statuses`."""
    return [name for name, result in evaluation.guardrails.items() if result.status in statuses]


def build_change_table(evaluation: Evaluation | WeightsEvaluation) -> ReportTable:
    """Return the change in satisfaction and in each guardrail metric, with its limit."""
    gain = format_interval(evaluation.gain, "+z.3f")
    if evaluation.gain is None and evaluation.predicted_gain is not None:
        gain = f"{evaluation.predicted_gain:+z.3f} (predicted)"
    incumbent = evaluation.incumbent if isinstance(evaluation, Evaluation) else "production"
    rows = [["satisfaction", incumbent, gain, "", "", evaluation.verdict]]
    rows += [
        [
            name,
            "production",
            format_change(result),
            format_limit(result),
            format_limit(result, result.max_risk),
            _STATUS_LABELS[result.status],
        ]
        for name, result in evaluation.guardrails.items()
    ]
    header = ["Metric", "Against", "Change (95% interval)", "Limit", "max_risk", "Result"]
    return ReportTable("Change per search", header, rows)


def format_change(guardrail: Guardrail) -> str:
    """Return the relative change with its interval, or the model's prediction if it has none."""
    if guardrail.change is None:
        return f"{guardrail.predicted_change:+z.1%} (predicted)"
    return format_interval(guardrail.change, "+z.1%")


def format_limit(guardrail: Guardrail, loss: float | None = None) -> str:
    """Return `loss`, by default the limit, as a signed change."""
    limit = -guardrail.direction * (guardrail.limit if loss is None else loss)
    return "none" if guardrail.status == "off" else f"{limit:+z.1%}"


def describe_fixed_vector(evaluation: Evaluation) -> list[str]:
    """Return one sentence if a fixed vector would do as well as the challenger, or none."""
    fixed = evaluation.best_fixed
    if not (fixed and fixed.is_as_good):
        return []
    return [
        f"One fixed vector would do as well: its predicted gain over production is "
        f"{fixed.gain:+.3f} within the guardrails, and the policy's is "
        f"{fixed.challenger_gain:+.3f}. Check it with "
        f"`safro evaluate --weights {_format_weights(fixed.weights)}`."
    ]


def build_advice_blocks(advice: ExplorationAdvice | None) -> list[ReportBlock]:
    """Return the exploration plans, with the predicted cost of each while it runs."""
    if not (advice and advice.plans):
        return []
    metrics = list(advice.plans[0].metric_costs)
    rows = [
        [
            f"explore={plan.explore}",
            f"{plan.searches:,}",
            f"{plan.days:,}",
            format_number(-plan.cost, "+z.4f"),
            *(format_number(-cost, "+z.1%") for cost in plan.metric_costs.values()),
        ]
        for plan in advice.plans
    ]
    caption = f"Exploration needed to prove a gain of {advice.gain:.3f}, and its predicted effect"
    return [
        ReportTable(caption, ["Rate", "Searches", "Days", "satisfaction", *metrics], rows),
        "The days must fit in `examples.days`. A canary or an A/B test needs far fewer searches.",
    ]


def describe_target(run: Run) -> str:
    """Return what the run counts as satisfaction, and the evidence on its quick switches."""
    target = "with 0 after a quick switch" if run.counts_switches_as_failures else "as stored"
    text = f"Satisfaction is the label {target} (reward.target={run.settings.reward.target})."
    if similarity := run.data.switch_similarity:
        text += (
            f" Quick switches lie at {similarity.value:.2f} ± {2 * similarity.standard_error:.2f} "
            "on a scale from searches with no quick follow-up, 0, to reformulated ones, 1."
        )
    return text


def describe_evaluation(run: Run) -> str:
    """Return the console summary of an evaluated run."""
    evaluation = _get_evaluation(run)
    blocks: list[ReportBlock] = [
        f"Run {run.run_id} against {evaluation.incumbent}: {evaluation.verdict}. "
        + evaluation.reason,
        build_change_table(evaluation),
        *([describe_target(run)] if run.counts_switches_as_failures else []),
        *_join_sentences(evaluation.blockers),
        *describe_fixed_vector(evaluation),
        *build_advice_blocks(evaluation.advice),
        *(f"Warning: {warning}" for warning in evaluation.warnings),
    ]
    return ReportSection("Evaluation", blocks).format_text()


def describe_weights_evaluation(evaluation: WeightsEvaluation) -> str:
    """Return the output of `safro evaluate`."""
    blocks: list[ReportBlock] = [
        f"Weights {_format_weights(evaluation.weights)} for {', '.join(evaluation.objectives)}, "
        f"against production {_format_weights(evaluation.production_weights)}: "
        f"{evaluation.verdict}. {evaluation.reason}",
        build_change_table(evaluation),
        *_join_sentences(evaluation.blockers),
    ]
    return ReportSection("Evaluation", blocks).format_text()


def _get_evaluation(run: Run) -> Evaluation:
    if run.evaluation is None:
        raise ValueError(f"Run {run.run_id} has no evaluation.")
    return run.evaluation


def _join_sentences(sentences: Sequence[str]) -> list[str]:
    return [" ".join(sentences)] if sentences else []


def _format_weights(weights: Sequence[float]) -> str:
    return ",".join(f"{weight:.6g}" for weight in weights)
