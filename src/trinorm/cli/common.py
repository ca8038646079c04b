"""What the commands share: the --json flag, consoles, errors, and the GPU that they work on."""

import contextlib
import json
import warnings
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.tuning.settings import SettingError
from trinorm.tuning.table import TableError

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def current_gpu() -> DeviceFacts | None:
    return device_facts(torch.device("cuda")) if torch.cuda.is_available() else None


def console(*, stderr: bool = False) -> Console:
    # Paths and the contents of tables are text, whatever brackets or colons they hold.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def plain_table(*titles: str) -> Table:
    columns = (Column(title, overflow="fold") for title in titles)
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)


def print_json(document: Any) -> None:
    typer.echo(json.dumps(document, indent=2))


def spelled(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in fields.items())


def counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line, without a traceback."""


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    """Show warnings, and errors of settings and files, as single lines on stderr."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: typer.echo(f"Warning: {message}", err=True)
        try:
            yield
        except BrokenPipeError:
            raise
        except (CommandError, SettingError, TableError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from error
