"""Follows the Python code that a forward runs: what it reads, and whether it does anything but compute."""

import contextlib
import contextvars
import functools
import gc
import hashlib
import os
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from trinorm.patch import state
from trinorm.patch.proof.guards import ABSENT, REGISTRIES, Guards
from trinorm.patch.proof.terms import QUERIES
from trinorm.patch.proof.unfit import Unfit
from trinorm.runtime.internals import variable_reader

# What their functions do to tensors shows in the operations, and depends on their arguments alone.
_LIBRARIES = frozenset({*sys.stdlib_module_names, "torch", "trinorm", "einops", "opt_einsum", "optree", "numpy"})
_REFUSED = {
    "random": "draws random numbers",
    "_random": "draws random numbers",
    "time": "reads the clock",
    "_io": "reads or writes a file",
    "torch.utils.checkpoint": "checkpoints itself",
}
_CONTAINERS = (list, dict, set)
# Their objects hold state that native code reads, or that differs between threads.
_OPAQUE_STATE = ("ctypes", "multiprocessing", "threading", "_thread", "itertools", "queue")
_QUESTIONS = ("is_", "_is_", "get_", "_get_", "are_", "_are_")
_IN_THE_FORM = "autocast|grad_enabled|torch_function"
_DEEPEST = 6  # containers can hold themselves
_OF_EVERY_MODULE = frozenset({*dir(nn.Module), *vars(nn.Module())} - {"training", "forward"})


class _Read(NamedTuple):
    read: Callable[[], Any]
    value: Any  # a copy, if it is a container
    write: Callable[[Any], Any] | None


class Reads:
    """Python's profiler shows which code runs. Whatever that code names, in what it can reach, counts as read."""

    def __init__(self, needs_gradient: bool) -> None:
        self.is_paused = False
        self.refusal: str | None = None
        self._needs_gradient = needs_gradient
        self._entered: dict[int, types.CodeType] = {}
        self._own_code: dict[int, types.CodeType] = {}  # that which is no library's
        self._import: types.FrameType | None = None
        self.names: set[str] = set()  # all that the code has
        self._owners: dict[int, Any] = {}  # classes and other objects
        self._outside: dict[Hashable, _Read] = {}
        self._visits: set[Hashable] = set()
        self._attributes: dict[tuple[str, str], None] = {}
        self._unregistered: list[tuple[str, str]] = []
        self._containers: dict[int, tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """For a thread of the proof's own, which has no other profiler. Undoes and refuses any change of state."""
        # A collection would run other objects' finalizers on this thread, as if they were part of the forward.
        was_collecting = gc.isenabled()
        gc.disable()
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(None)
            if was_collecting:
                gc.enable()
            if self._undo_changes():
                self.refusal = "its forward changes state outside its tensors"
            # The forward may have caught the refusal.
            if self.refusal:
                raise Unfit(self.refusal) from None

    def attribute(self, path: str, part: Any, name: str) -> None:
        """Code has asked a part of the stand-in for this attribute."""
        if name in _OF_EVERY_MODULE or name.startswith(("__", "_trinorm")) or (path, name) in self._attributes:
            return
        held, cls = vars(part), type(part).__bases__[0]
        # The outline checks the empty parameters.
        if name in held["_parameters"] or any(held[kind].get(name) is not None for kind in REGISTRIES):
            return
        if not callable(getattr(cls, name, None)) and name not in held:
            self._unregistered.append((path, name))
        self._follow(cls, ())
        if name not in held:
            self._read_from(cls, name)
        value = held.get(name, ABSENT)
        if name == "forward":
            # A linear map never reads it, but it tells when one of another size has taken its place.
            if "out_features" in held:
                self._attributes[path, "out_features"] = None
        # Each of einops's layers has plans of its own, made from its pattern.
        elif not isinstance(value, Tensor) and (state.is_plain(value) or not cls.__module__.startswith("einops.")):
            self._attributes[path, name] = None
            self._follow(value, ())

    def guards(self, parts: Mapping[str, dict[str, Any]]) -> Guards:
        """For the module whose stand-in ran."""
        attributes = tuple(each for each in self._attributes if each[0] in parts)
        return Guards(
            attributes,
            tuple(each.read for each in self._outside.values()),
            [_copied(parts[path].get(name, ABSENT)) for path, name in attributes],
            [each.value for each in self._outside.values()],
            tuple(each for each in self._unregistered if each[0] in parts),
        )

    def fingerprint(self) -> str:
        """Of the code that ran, the libraries' aside."""
        ran = self._own_code.values()
        texts = [
            (code.co_code, code.co_names, [each for each in code.co_consts if state.is_plain(each)]) for code in ran
        ]
        return hashlib.sha256(repr(texts).encode()).hexdigest()

    def _notice(self, frame: types.FrameType, event: str, called: Any) -> None:
        if self.is_paused:
            return
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
        elif event == "call":
            if id(frame.f_code) not in self._entered:
                self._enter(frame)
        elif event == "c_call":
            if id(frame.f_code) in self._own_code:
                self._check_builtin(called)
            if called.__name__.startswith(_QUESTIONS):
                self._note_question(called, frame)

    def _enter(self, frame: types.FrameType) -> None:
        code, namespace = frame.f_code, frame.f_globals
        home = str(namespace.get("__name__"))
        if code.co_name == "<module>":
            self._import = frame
        elif home == "os" and code.co_name == "__getitem__":
            read = variable_reader(name := frame.f_locals["key"])
            self._outside[id(os.environ), name] = _Read(read, read(), None)
        elif home in _REFUSED:
            self._refuse(_REFUSED[home])
        elif home.startswith("triton."):
            self._refuse("launches a kernel of its own")
        elif self._needs_gradient and code.co_name in ("forward", "setup_context") and _takes_context(frame):
            self._refuse("has a backward pass of its own")
        elif state.is_detour(code) or (_is_library(home) and not _is_torchs_layer(home, code)):
            self._entered[id(code)] = code
        else:
            self._entered[id(code)] = self._own_code[id(code)] = code
            names = {
                *code.co_names,
                *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier()),
            }
            new, self.names = names - self.names, self.names | names
            for owner in list(self._owners.values()):
                self._read_all_from(owner, new)
            self._read_namespace(namespace, code.co_names)

    def _check_builtin(self, function: Any) -> None:
        """Before it runs: an extension would launch its kernel on the null pointers of meta tensors."""
        home = function.__module__ or type(function.__self__).__module__
        if home in _REFUSED:
            self._refuse(_REFUSED[home])
        elif function is print:
            self._refuse("prints")
        elif function.__module__ and not _is_library(home):
            self._refuse(f"calls {home}.{function.__name__}, whose work cannot be watched")

    def _note_question(self, function: Any, frame: types.FrameType) -> None:
        """One about a flag or mode of torch's, beyond those that a call's form has."""
        name, asker, is_own = (
            function.__name__,
            str(frame.f_globals.get("__name__")),
            id(frame.f_code) in self._own_code,
        )
        if not str(function.__module__).startswith("torch") or name in QUERIES or re.search(_IN_THE_FORM, name):
            return
        if is_own or asker == "torch" or asker.startswith("torch.backends"):
            try:
                self._outside[id(function), name] = _Read(function, function(), None)
            except TypeError:
                if is_own:
                    self._refuse(f"asks torch's {name}, which cannot be guarded")

    def _refuse(self, deed: str) -> None:
        self.refusal = f"its forward {deed}"
        raise Unfit(self.refusal)

    def _read_namespace(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in sorted(namespace.keys() & names):
            read, write = functools.partial(namespace.get, name), functools.partial(namespace.__setitem__, name)
            if self._note((id(namespace), name, names), (id(namespace), name), read, write):
                self._follow(namespace[name], names)

    def _read_all_from(self, owner: Any, names: Iterable[str]) -> None:
        if isinstance(owner, type):
            known = {name for base in _own_bases(owner) for name in vars(base)}
        else:
            known = {*getattr(owner, "__dict__", ()), *getattr(type(owner), "__slots__", ())}
        for name in sorted(known.intersection(names)):
            if not name.startswith(("__", "_trinorm")):
                self._read_from(owner, name)

    def _read_from(self, owner: Any, name: str) -> None:
        # A base's definition is reached through `super()`.
        bases = [base for base in _own_bases(owner)[1:] if name in vars(base)] if isinstance(owner, type) else []
        for each in (owner, *bases):
            read, key = functools.partial(getattr, each, name, ABSENT), (id(each), name)
            if self._note(key, key, read, functools.partial(setattr, each, name)):
                self._follow(read(), ())

    def _note(self, visit: Hashable, key: Hashable, read: Callable[[], Any], write: Any) -> bool:
        """Whether this is the first such visit."""
        if key not in self._outside:
            self._outside[key] = _Read(read, _copied(read()), write)
        is_first = visit not in self._visits
        self._visits.add(visit)
        return is_first

    def _follow(self, value: Any, names: tuple[str, ...], depth: int = 0) -> None:
        """Note what code can read through this value. It reaches into a Python module with `names` alone."""
        if (state.is_plain(value) and type(value) is not list) or isinstance(value, Tensor) or depth > _DEEPEST:
            return
        members: Iterable[Any] = ()
        if isinstance(value, types.ModuleType):
            # Programs replace the functions of torch's layers. Its other names are taken to stay.
            if value in (torch, nn) and "functional" in names:
                self._read_namespace(vars(nn.functional), names)
            elif value is nn.functional or not _is_library(value.__name__):
                self._read_namespace(vars(value), names)
        elif isinstance(value, (tuple, *_CONTAINERS)):
            if not isinstance(value, tuple):
                self._containers.setdefault(id(value), (value, _copied(value, _DEEPEST)))
            members = dict.values(value) if isinstance(value, dict) else value
        elif isinstance(value, functools.partial):
            members = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, types.MethodType | property):
            members = (value.fget,) if isinstance(value, property) else (value.__func__, value.__self__)
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        elif isinstance(value, contextvars.ContextVar):
            read = functools.partial(value.get, ABSENT)
            if self._note(id(value), id(value), read, None):
                members = (read(),)
        elif _has_hidden_state(value):
            self._refuse(f"can read a {type(value).__name__}, whose contents cannot be guarded")
        elif id(value) not in self._owners and _is_followed(value):
            self._owners[id(value)] = value
            self._read_all_from(value, self.names)
            members = () if isinstance(value, type) else (type(value),)
        for member in list(members):
            self._follow(member, names, depth + 1)

    def _follow_function(self, function: types.FunctionType) -> None:
        if _is_library(str(function.__globals__.get("__name__"))) or state.is_detour(function.__code__):
            return
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        places: list[tuple[Any, str]] = [(cell, "cell_contents") for name, cell in cells if name != "__class__"]
        places += [(function, name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        for owner, name in places:
            with contextlib.suppress(ValueError):  # a cell may be empty
                read, key = functools.partial(getattr, owner, name), (id(owner), name)
                if self._note(key, key, read, functools.partial(setattr, owner, name)):
                    self._follow(read(), function.__code__.co_names)

    def _undo_changes(self) -> bool:
        changed = [(each, before) for each, before in self._containers.values() if not _has_members(each, before)]
        for container, before in changed:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        moved = [
            each for each in self._outside.values() if (now := each.read()) is not each.value and now != each.value
        ]
        for each in moved:
            if each.write:
                each.write(each.value)
        return bool(changed or moved)


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES


def _is_torchs_layer(module_name: str, code: types.CodeType) -> bool:
    return module_name.startswith("torch.nn.modules.") and code.co_name == "forward"


def _takes_context(frame: types.FrameType) -> bool:
    return any(issubclass(type(value), FunctionCtx) for value in frame.f_locals.values())


def _is_followed(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, nn.Module) or not _is_library(value.__module__)
    return type(value).__name__ in ("SimpleNamespace", "Namespace") or not _is_library(type(value).__module__)


def _has_hidden_state(value: Any) -> bool:
    is_mutable = hasattr(type(value), "__setitem__") and not (
        _is_followed(value) or value is os.environ or callable(value)
    )
    return is_mutable or any(base.__module__.partition(".")[0] in _OPAQUE_STATE for base in type(value).__mro__)


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base is not nn.Module and base is not object]


def _copied(value: Any, depth: int = 0) -> Any:
    if not isinstance(value, _CONTAINERS) or depth > _DEEPEST:
        return value
    if isinstance(value, dict):
        return {key: _copied(member, depth + 1) for key, member in dict.items(value)}
    return [_copied(member, depth + 1) for member in value] if isinstance(value, list) else set(value)


def _has_members(container: Any, before: Any) -> bool:
    now, then = (dict.values(each) if isinstance(each, dict) else each for each in (container, before))
    return len(container) == len(before) and set(map(id, now)) == set(map(id, then))
