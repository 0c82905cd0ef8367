"""The report's section on the newest run's training curves, and the runs before it."""

from typing import TYPE_CHECKING

from safro.lake.promotion_state import PromotionState
from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    Chart,
    ReportBlock,
    ReportSection,
    ReportTable,
    format_interval,
)
from safro_pipeline.run_record import Run
from training.evaluation.records import ModelFit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LISTED_RUNS = 10
_MODEL_LABELS = {"reward_model": "reward model", "judge": "outcome model"}


def build_training_section(run: Run, runs: list[Run], state: PromotionState) -> ReportSection:
    """Return the section on how `run` trained, with the newest of `runs` in a table."""
    searches = ", ".join(f"{count:,} {split}" for split, count in run.data.searches.items())
    plots = []
    if run.reward_model and (curve := run.reward_model.curve):
        plots.append(_build_curve_chart("Reward model", curve, ["train_loss", "validation_loss"]))
    if run.policy and (curve := run.policy.curve):
        plots += [
            _build_curve_chart(f"Policy: {name.replace('_', ' ')}", curve, [name])
            for name in curve[0]
            if name != "epoch"
        ]
    blocks: list[ReportBlock] = [
        f"Run {run.run_id}, seed {run.seed}, on labels through {run.through}. "
        f"Searches: {searches}.",
        plots,
    ]
    if run.evaluation:
        plots.append(_build_calibration_chart(run.evaluation.fit))
        blocks.append(_build_error_table(run.evaluation.fit))
    return ReportSection("Training", [*blocks, _build_run_table(runs, state)])


def _build_curve_chart(caption: str, points: list[dict[str, float]], names: list[str]) -> Chart:
    def draw_curve(axes: Axes) -> None:
        series = {name.replace("_", " "): [point.get(name) for point in points] for name in names}
        charts.draw_lines(axes, [point["epoch"] for point in points], series)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True)

    return Chart(caption, draw_curve)


def _build_calibration_chart(fits: dict[str, ModelFit]) -> Chart:
    def draw_calibration(axes: Axes) -> None:
        for name, fit in fits.items():
            points = [(point.predicted, point.observed) for point in fit.calibration]
            axes.plot(*zip(*points, strict=True), marker=".", label=_MODEL_LABELS[name])
        limits = axes.get_xlim()
        axes.plot(limits, limits, color="#9ca3af", linewidth=0.8, zorder=1)
        axes.set(xlabel="predicted satisfaction", ylabel="observed")
        axes.legend()

    return Chart("Calibration on test users", draw_calibration)


def _build_error_table(fits: dict[str, ModelFit]) -> ReportTable:
    rows = [
        [_MODEL_LABELS[name], *(f"{e:.4f}" for e in (f.mse, f.request_only_mse, f.constant_mse))]
        for name, f in fits.items()
    ]
    header = ["", "Model", "Without the list", "A constant"]
    return ReportTable("Mean squared error on test users", header, rows)


def _build_run_table(runs: list[Run], state: PromotionState) -> ReportTable:
    roles = {state.canary: " (canary)", state.promoted: " (served)"}
    rows = [
        [
            run.run_id + roles.get(run.run_id, ""),
            str(run.through),
            run.verdict or "unfinished",
            format_interval(run.evaluation.gain if run.evaluation else None, "+.4f"),
        ]
        for run in reversed(runs[-_MAX_LISTED_RUNS:])
    ]
    return ReportTable("Newest runs", ["Run", "Through", "Verdict", "Gain in satisfaction"], rows)
