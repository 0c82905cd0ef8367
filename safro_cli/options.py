"""The options that commands share."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from etl.tables.lake import Lake

DAY = click.DateTime(["%Y-%m-%d"])
_NIGHTLY_COMMANDS = ("run", "label", "check", "rollout", "train", "vacuum", "insights", "report")
_TRIAL_COMMANDS = ("evaluate", "compare", "study", "experiment")
_TRIAL_OPTIONS = ("dry_run", "no_promote", "like")


def parse_weights(text: str) -> list[float]:
    """Return the numbers of a `--weights` option."""
    try:
        return [float(number) for number in text.strip("[] ").split(",")]
    except ValueError:
        raise click.BadParameter(f"expected numbers separated by commas, not {text!r}") from None


def add_settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --config and --set, passed as `config` and `assignments`."""
    command = click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override one setting."
    )(command)
    return click.option("--config", metavar="FILE", help="Settings, as TOML.")(command)


def add_input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add what `label` and `run` share, named as the arguments of the label step."""
    options = [
        click.argument("logs", metavar="[LOG]...", nargs=-1),
        click.option(
            "--feedback", multiple=True, metavar="PATH", help="Feedback in a table of its own."
        ),
        click.option(
            "--activity", multiple=True, metavar="PATH", help="Other visits that count as a return."
        ),
        click.option(
            "--through",
            type=DAY,
            metavar="DAY",
            callback=lambda _context, _option, day: day and day.date(),
            help="The last complete day. Default: the day before the last in the lake.",
        ),
        click.option(
            "--replace-day",
            "replace_days",
            type=DAY,
            metavar="DAY",
            multiple=True,
            callback=lambda _context, _option, days: [day.date() for day in days],
            help="Drop this day's stored rows first.",
        ),
        click.option("--restate", is_flag=True, help="Relabel the whole lake with new settings."),
    ]
    return functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def add_lake_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --lake, --config and --set. The command receives a StepContext."""

    @click.option("--lake", required=True, metavar="DIR", help="The lake: a directory or a URI.")
    @add_settings_options
    @functools.wraps(command)
    def run_on_lake(
        lake: str, config: str | None, assignments: tuple[str, ...], **options: Any
    ) -> None:
        from etl.tables.lake import Lake
        from safro_pipeline.context import StepContext
        from safro_pipeline.settings import apply_assignments, read_config

        opened, restate = Lake(lake), options.pop("restate", False)
        name = command.__name__
        is_trial = name in _TRIAL_COMMANDS or any(map(options.get, _TRIAL_OPTIONS))
        with nullcontext() if is_trial else _record_command(opened, name, options):
            settings = read_config(config)
            overrides = apply_assignments(settings, assignments)
            command(StepContext(opened, overrides, restate, settings, is_trial), **options)

    return run_on_lake


def _record_command(lake: Lake, name: str, options: dict[str, Any]) -> AbstractContextManager[None]:
    """Export the metrics of a nightly command."""
    if name not in _NIGHTLY_COMMANDS:
        return nullcontext()
    from safro_pipeline.metrics_export import record_step

    return record_step(lake, options.get("step") or name)
