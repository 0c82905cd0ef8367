"""`safro arrived`."""

import click


@click.command()
@click.argument("logs", nargs=-1, required=True, metavar="LOG...")
def arrived(logs: tuple[str, ...]) -> None:
    """Print each path, directory or glob that contains a file, for a scheduler."""
    from etl.ingest.files import find_files

    for log in logs:
        if find_files(log):
            click.echo(log)
