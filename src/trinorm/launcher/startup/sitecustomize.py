"""Python runs this at its start, in every process of a command, because `trinorm run` puts this folder on PYTHONPATH.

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
import tempfile
from collections.abc import Callable
from typing import Any

# JSON: the command's process id, `patch`'s options, and once a Python has made it, the ledger's folder.
_VARIABLE = "TRINORM_RUN"
_HERE = os.path.dirname(__file__)


class _AfterTorch:
    """An import finder that finds nothing itself. It calls a function once torch has loaded.

    Where trinorm is what imports torch, that waits for trinorm too.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "trinorm") or self._is_busy:
            return None
        spec = self._unseen(importlib.util.find_spec, name)
        if spec and spec.origin:
            spec.loader.exec_module = functools.partial(self._load, spec.loader)
        return spec

    def _load(self, loader: Any, module: Any) -> None:
        del loader.exec_module
        self._unseen(loader.exec_module, module)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._function()

    def _unseen(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self._is_busy = True
        try:
            return function(argument)
        finally:
            self._is_busy = False


def _join(command: dict[str, Any]) -> None:
    is_outermost = not os.path.isdir(command.get("ledger", ""))
    if is_outermost:
        command["ledger"] = tempfile.mkdtemp(prefix="trinorm-run-")
        # That remembered TMPDIR, which the program may yet set.
        tempfile.tempdir = None
        os.environ[_VARIABLE] = json.dumps(command)
    ledger = _without_package("launcher", "ledger.py").Ledger(command["ledger"])
    # A program that replaces itself by another Python keeps its process id.
    if is_outermost or os.getpid() == command["pid"]:
        atexit.register(_summarize, ledger, os.getpid(), is_command=os.getpid() == command["pid"])
    sys.meta_path.insert(0, _AfterTorch(functools.partial(_watch, command["options"], ledger)))


def _watch(options: dict[str, Any], ledger: Any) -> None:
    try:
        importlib.import_module("trinorm.launcher.watch").start(options, ledger)
    except Exception as error:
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


def _say(*lines: str) -> None:
    # The program may have closed either stream. Where both go to one file, its own output comes first.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write("".join(f"trinorm: {line}\n" for line in lines))


def _without_package(*path: str) -> Any:
    """One of trinorm's files. Importing it would import torch."""
    spec: Any = importlib.util.spec_from_file_location(path[-1], os.path.join(_HERE, os.pardir, os.pardir, *path))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _run_shadowed_file() -> None:
    """The installation may have a sitecustomize of its own."""
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if _VARIABLE in os.environ:
    _join(json.loads(os.environ[_VARIABLE]))
_run_shadowed_file()
