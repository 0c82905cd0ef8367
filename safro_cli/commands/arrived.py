"""`safro arrived`."""

from contextlib import suppress

import click


@click.command()
@click.argument("logs", nargs=-1, required=True, metavar="LOG...")
def arrived(logs: tuple[str, ...]) -> None:
    """Print each path, directory or glob that contains a file, for a scheduler."""
    from etl.ingest.files import list_files
    from safro.errors import InputError

    for log in logs:
        with suppress(InputError):
            list_files(log)
            click.echo(log)
