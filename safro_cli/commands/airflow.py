"""`safro airflow`."""

from pathlib import Path

import click

DAGS_DIRECTORY = Path(__file__).resolve().parents[2] / "dags"


@click.command()
@click.option(
    "--home",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default="airflow-demo",
    show_default=True,
    help="For Airflow's database and logs, and the demo's log and lake.",
)
@click.option("--port", type=click.IntRange(1024, 65535), default=8080, show_default=True)
@click.option(
    "--dags-folder",
    "print_dags_directory",
    is_flag=True,
    help="Only print where the DAG files are.",
)
def airflow(home: Path, port: int, print_dags_directory: bool) -> None:
    """Run the DAGs in a standalone Airflow, on loopback, until Ctrl-C.

    They work on a simulated log, unless SAFRO_LOG and SAFRO_LAKE name yours.
    """
    if print_dags_directory:
        click.echo(DAGS_DIRECTORY)
        return
    from safro_cli.standalone import run_standalone

    run_standalone(home, port, DAGS_DIRECTORY)
