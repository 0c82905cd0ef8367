"""The whole loop in the simulated shop, through the real commands, with one `safro run` a week.

python -m benchmarks.closed_loop NEW_DIRECTORY [--world 1] [--users 4000] [--weeks 14]
"""

from pathlib import Path
from types import SimpleNamespace

import click
from click.testing import CliRunner

from safro_cli.main import main as safro
from safro_cli.simulator.shop import Shop
from tests.support.closed_loop import Week, run_closed_loop


def run_command(*arguments: object) -> SimpleNamespace:
    """Run `safro` in this process, so that all weeks share one JVM."""
    result = CliRunner().invoke(safro, list(map(str, arguments)), catch_exceptions=False)
    return SimpleNamespace(code=result.exit_code, stdout=result.stdout, stderr=result.stderr)


@click.command()
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("--world", default=1)
@click.option("--users", default=4000)
@click.option("--weeks", default=14)
@click.option("--shift-day", default=56, help="The day on which preferences shift.")
@click.option("--explore", default=0.1)
def main(
    directory: Path, world: int, users: int, weeks: int, shift_day: int, explore: float
) -> None:
    """Print each week's true results. The commands' messages go to DIRECTORY/day-N.log."""

    def print_week(week: Week) -> None:
        (directory / f"day-{week.day_count}.log").write_text(week.stderr)
        changes = ", ".join(
            f"{name} {value:+.1%}" for name, value in week.guardrail_changes.items()
        )
        status = week.status
        print(
            f"day {week.day_count}: served {changes}; exit {week.exit_code}, {status['verdict']}; "
            f"promoted {status['promoted']} has {week.share_of_gain:.0%} of the gain; "
            f"last change: {status['last_change']}",
            flush=True,
        )

    shop = Shop(world, shift_day=shift_day)
    run_closed_loop(run_command, directory, shop, users, weeks, explore, on_week=print_week)


if __name__ == "__main__":
    main()
