"""`trinorm run`. The `trinorm` program loads this file alone, so it imports nothing of trinorm."""

import json
import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

CHOICES = {
    "precision": ("ieee", "tf32", "bfloat16", "float16"),
    "memory": ("low",),
    "TRINORM_BACKEND": ("auto", "hopper", "triton", "torch"),
}
# All that follows COMMAND is its own.
SETTINGS = {"allow_interspersed_args": False}
# As in a shell.
_NOT_EXECUTABLE, _NOT_FOUND = 126, 127


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="A program or a Python file, and its arguments.")
    ],
    module: Annotated[bool, typer.Option("-m", help="COMMAND is a module, as in python -m.")] = False,
    precision: Annotated[str | None, typer.Option(metavar="P", help="As in trinorm.patch, such as bfloat16.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="low", help="As in trinorm.patch.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Check each layer beside the model's own code.")] = False,
) -> None:
    """Run a command, and patch each model that it calls: trinorm run boltz predict input.yaml"""
    given = {"precision": precision, "memory": memory, "TRINORM_BACKEND": os.environ.get("TRINORM_BACKEND") or None}
    for name, value in given.items():
        if value not in (None, *CHOICES[name]):
            raise typer.BadParameter(f"{name} is {value!r}, expected one of {', '.join(CHOICES[name])}")
    arguments = [sys.executable, "-m", *command] if module else [*_program(command[0]), *command[1:]]
    startup = str(Path(__file__).parent.with_name("launcher") / "startup")
    options = {"precision": precision, "memory": memory, "verify": verify}
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")])),
        "TRINORM_RUN": json.dumps({"pid": os.getpid(), "options": options}),
    }
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # The command takes this process's place, and with it its streams, its signals and its exit status.
        os.execve(arguments[0], arguments, os.environ | variables)
    except OSError as error:
        typer.echo(f"Error: cannot run {arguments[0]}: {error.strerror}", err=True)
        raise typer.Exit(_NOT_EXECUTABLE) from error


def main(arguments: list[str]) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(context_settings=SETTINGS)(run)
    app(arguments, prog_name="trinorm run")


def _program(name: str) -> list[str]:
    # This environment's programs come first, since they can import trinorm.
    program = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    if os.path.isfile(name) and (name.endswith(".py") or not program):
        return [sys.executable, name]
    if program is None:
        typer.echo(
            f"Error: COMMAND is {name!r}, expected a program on PATH, a Python file, or -m and a module", err=True
        )
        raise typer.Exit(_NOT_FOUND)
    return [program]
