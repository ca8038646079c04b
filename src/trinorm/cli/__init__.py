"""The `trinorm` command line."""

import typer

from trinorm.cli import cache, check, tune
from trinorm.cli.bench import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check.check)
app.command()(bench)
app.command()(tune.tune)
app.add_typer(cache.app, name="cache")


@app.callback()
def trinorm() -> None:
    """Fused normalization and triangle-multiplication kernels for PyTorch."""


def main() -> None:
    app(prog_name="trinorm")
