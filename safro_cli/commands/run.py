"""`safro run`."""

from typing import TYPE_CHECKING, Any

import click

from safro_cli.options import add_input_options, add_lake_options

if TYPE_CHECKING:
    from safro_pipeline.context import StepContext


@click.command()
@add_input_options
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True, help="For training."
)
@add_lake_options
def run(context: StepContext, seed: int, **inputs: Any) -> None:
    """Label, check, roll out, train, expire old files, find insights and report: one night.

    A log with no candidates is not trained on. If the check fails, a harmful model is still
    withdrawn and the report is written, but nothing is trained, and the exit code is 3.
    """
    from safro_pipeline.metrics_export import record_step
    from safro_pipeline.steps.label import label_logs
    from safro_pipeline.steps.nightly import process_new_labels

    with record_step(context.lake, "label"):
        label_logs(context, **inputs)
    process_new_labels(context, seed)
