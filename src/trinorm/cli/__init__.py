"""The `trinorm` command line."""

from typing import Annotated

import typer

from trinorm import __version__
from trinorm.cli import cache, check, run, tune
from trinorm.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(check.check)
app.command()(bench)
app.command()(tune.tune)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"trinorm {__version__}")
        raise typer.Exit


@app.callback()
def trinorm(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fused kernels for normalization and for the layers of AlphaFold-style models."""


def main() -> None:
    app(prog_name="trinorm")
