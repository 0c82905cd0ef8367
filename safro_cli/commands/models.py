"""`safro models`."""

import json
from typing import TYPE_CHECKING, Any

import click

from safro_cli.options import add_lake_options

if TYPE_CHECKING:
    from safro.lake.promotion_state import PromotionState
    from safro_pipeline.context import StepContext
    from safro_pipeline.run_record import Run

_COLUMNS = (
    *("run", "through", "examples", "seed", "method"),
    *("verdict", "gain", "against", "state", "guardrails"),
)


@click.command()
@add_lake_options
@click.option("--json", "as_json", is_flag=True, help="With every setting and metric.")
def models(context: StepContext, as_json: bool) -> None:
    """List the training runs, oldest first."""
    from safro_pipeline.run_record import RunRegistry

    context.lake.read_manifest()  # raises if there is no lake
    registry = RunRegistry(context.lake.location)
    state, runs = registry.read_promotion_state(), registry.list_runs()
    if as_json:
        click.echo(json.dumps([_build_json(run, state) for run in runs], indent=1))
        return
    rows = [_COLUMNS, *(_format_row(run, state) for run in runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def _build_json(run: Run, state: PromotionState) -> dict[str, Any]:
    stored_fields = {"run_id", "created", "seed", "no_promote", "evaluation"}
    return {
        **run.model_dump(mode="json", include=stored_fields),
        "through": str(run.through),
        "examples_version": run.examples_version,
        "settings": {**run.manifest.settings, **run.settings.model_dump(mode="json")},
        "verdict": run.verdict,
        "state": _describe_state(run, state),
    }


def _format_row(run: Run, state: PromotionState) -> tuple[str, ...]:
    from safro_pipeline.report.summary import format_change, format_limit

    evaluation = run.evaluation
    gain = evaluation.gain if evaluation else None
    guardrails = evaluation.guardrails if evaluation else {}
    return (
        run.run_id,
        str(run.through),
        f"v{run.examples_version}",
        str(run.seed),
        run.settings.training.method,
        run.verdict or "unfinished",
        f"{gain.value:+.3f} [{gain.low:+.3f}, {gain.high:+.3f}]" if gain else "-",
        evaluation.incumbent if evaluation else "-",
        _describe_state(run, state) or "",
        "; ".join(
            f"{name} {format_change(result)} limit {format_limit(result)} {result.status}"
            for name, result in guardrails.items()
        ),
    )


def _describe_state(run: Run, state: PromotionState) -> str | None:
    events = [change.how for change in state.changes if change.run_id == run.run_id]
    promotions = [how for how in events if how in ("evaluation", "manual", "rollout")]
    if run.run_id == state.promoted:
        return f"served ({promotions[-1]}{', held' if state.held else ''})"
    if run.run_id == state.canary:
        return "canary"
    if run.run_id == state.awaiting_approval:
        return "awaiting approval"
    if promotions:
        return "replaced" if run.run_id in state.served else "rolled back"
    return "withdrawn canary" if "canary" in events else None
