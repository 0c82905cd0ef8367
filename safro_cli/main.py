"""The entry point: finds the command, and turns failures into messages and exit codes."""

import importlib
import logging
import sys
from typing import Any

import click

from safro_cli.failures import classify_failure

# Each is the click command of that name in safro_cli/commands/<name>.py.
COMMANDS = (
    *("demo", "simulate", "run", "label", "check", "suite", "train", "report", "status", "export"),
    *(
        "insights",
        "study",
        "compare",
        "experiment",
        "models",
        "evaluate",
        "promote",
        "rollout",
        "rollback",
        "bundle",
        "serve",
    ),
    *("accept", "forget", "vacuum", "airflow", "arrived"),
)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clear_progress_line = "\r\x1b[K" if sys.stderr.isatty() else ""
        click.echo(clear_progress_line + record.getMessage(), err=True)


def _configure_logging() -> None:
    for package in ("safro", "safro_cli", "safro_pipeline", "etl", "expectations", "training"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)


class _Safro(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"safro_cli.commands.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        _configure_logging()
        try:
            return super().invoke(ctx)
        except Exception as error:
            if failure := classify_failure(error):
                click.echo(f"Error: {failure.message}", err=True)
                ctx.exit(failure.exit_code)
            raise


@click.group(cls=_Safro, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="safro")
def main() -> None:
    """Rank search results for satisfaction instead of clicks.

    Exit codes: 0 success, 1 a failure that a retry could cure, 2 bad usage, settings or input,
    3 a failed quality gate.
    """
