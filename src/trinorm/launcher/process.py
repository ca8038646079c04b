"""The start and the end of each Python process of a command.

It imports neither torch nor trinorm before the program does, which may first set variables that torch reads.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

# JSON: the command's process id and `patch`'s options. Once a Python has made it, the ledger's folder and its owner.
_VARIABLE = "TRINORM_RUN"


def join() -> None:
    # The first to be registered is the last to run.
    atexit.register(_keep_status_of_ctrl_c)
    command, ledgers = json.loads(os.environ[_VARIABLE]), _without_package("launcher", "ledger.py")
    if not os.path.isdir(command.get("ledger", "")):
        command |= {"ledger": ledgers.new_folder(), "owner": os.getpid()}
        os.environ[_VARIABLE] = json.dumps(command)
    elif command["owner"] == os.getpid():
        # A program that replaces itself by another Python keeps its process id, but not its locks.
        ledgers.hold(command["ledger"])
    ledger = ledgers.Ledger(command["ledger"])
    if command["owner"] == os.getpid():
        atexit.register(_summarize, ledger, os.getpid(), is_command=os.getpid() == command["pid"])
    # Where trinorm is what imports torch, the watch waits for trinorm too.
    watch = functools.partial(_then_watch, command["options"], ledger)
    _without_package("launcher", "imports.py").around_first_import(("torch", "trinorm"), watch)


@contextlib.contextmanager
def _then_watch(options: dict[str, Any], ledger: Any, module: Any) -> Iterator[None]:
    yield
    try:
        importlib.import_module("trinorm.launcher.watch").start(options, ledger)
    except Exception as error:
        _without_package("runtime", "signals.py").raise_if_interruption(error)
        _say(f"{sys.executable} runs unpatched, because trinorm cannot start in it: {type(error).__name__}: {error}")


def _summarize(ledger: Any, pid: int, *, is_command: bool) -> None:
    # A fork inherits the functions of atexit.
    if os.getpid() != pid:
        return
    tally, missing = ledger.close()
    if tally:
        _say(*_without_package("patch", "summary.py").summary_lines(tally))
    if missing:
        _say(f"Not counted: {missing} of the processes with a model, which had been killed or had not ended")
    # A shell script's small Python tools stay silent.
    if not tally and not missing and (is_command or "torch" in sys.modules):
        _say("Ran fused: nothing. No call of a model with a layer that trinorm knows was seen.")


def _keep_status_of_ctrl_c() -> None:
    """Have a program that Ctrl-C ended die of that signal, whatever has run at its exit.

    CPython notes the interrupt in a flag that each `exec` of a string resets, and torch's compiler, which patching may
    load, runs one at exit where tabulate is installed. An `exec` that is interrupted itself sets the flag again.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _say(*lines: str) -> None:
    # The program may have closed either stream. Where both go to one file, its own output comes first.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"trinorm: {line}\n" for line in lines))


def _without_package(*path: str) -> Any:
    """One of trinorm's files. Importing it would import torch."""
    package = os.path.dirname(os.path.dirname(__file__))
    spec: Any = importlib.util.spec_from_file_location(path[-1], os.path.join(package, *path))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
