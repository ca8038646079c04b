"""Steps in when the program imports a module. It is loaded before torch, so it imports none."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

Around = Callable[[ModuleType], AbstractContextManager[None]]


def around_first_import(names: Collection[str], around: Around) -> None:
    """Run the code of whichever of these modules is imported first inside `around(module)`."""
    sys.meta_path.insert(0, _Wrapper(names, around))


def where_missing(name: str, path: str) -> None:
    """Load this file as the module, if nothing else has one of that name when it is imported."""
    sys.meta_path.append(_LastResort(name, path))


class _Wrapper:
    """An import finder that finds nothing itself."""

    def __init__(self, names: Collection[str], around: Around) -> None:
        self._names, self._around = names, around
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names or self._is_busy:
            return None
        spec = self._unseen(importlib.util.find_spec, name)
        if spec and spec.origin:
            spec.loader.exec_module = functools.partial(self._load, spec.loader)
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        if self not in sys.meta_path:
            loader.exec_module(module)
            return
        with self._around(module):
            self._unseen(loader.exec_module, module)
            sys.meta_path.remove(self)

    def _unseen(self, function: Callable[[Any], Any], argument: Any) -> Any:
        self._is_busy = True
        try:
            return function(argument)
        finally:
            self._is_busy = False


class _LastResort:
    def __init__(self, name: str, path: str) -> None:
        self._name, self._path = name, path

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        return importlib.util.spec_from_file_location(name, self._path) if name == self._name else None
