"""A stand-in for a module: its classes and attributes, with other tensors, and no switch, hook or adapter."""

import functools
import inspect
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn

from trinorm.patch import state
from trinorm.patch.proof.outline import StandIns
from trinorm.patch.proof.watch import running

_PATH, _CHUNKS = "_trinorm_path", "_trinorm_chunks"


def twin_of(
    module: nn.Module,
    values: Callable[[Tensor], Tensor],
    stand_ins: StandIns,
    called: Container[str] = (),
    chunk: int | None = None,
    path: str = "",
) -> Any:
    """`values` makes each tensor. The parts in `called` are empty, and `chunk` is every chunk size in it."""
    cls = nn.Module if path in called else type(module)
    twin: Any = object.__new__(_watched_class(cls, id(cls), _replaced_methods(cls, stand_ins)))
    held = vars(twin)
    held.update(vars(nn.Module()), training=module.training, **{_PATH: path})
    if chunk and path:
        held[_CHUNKS] = [(name, index, chunk) for name, index in _chunk_defaults(state.own_method(cls, "forward"))]
    if path in called:
        return twin
    for name, value in state.attributes(module).items():
        held[name] = chunk if chunk and "chunk" in name and type(value) is int else value
    held["_parameters"].update(module._parameters)
    held["_buffers"].update(module._buffers)
    for name, tensor in state.tensors(module).items():
        place = next((held[kind] for kind in ("_parameters", "_buffers") if name in held[kind]), held)
        place[name] = values(tensor)
    held["_modules"].update(module._modules)
    for name, child in state.children(module).items():
        held["_modules"][name] = twin_of(child, values, stand_ins, called, chunk, f"{path}.{name}" if path else name)
    return twin


def parts_of(twin: nn.Module) -> dict[str, dict[str, Any]]:
    return {path: vars(part) for path, part in (("", twin), *state.descendants(twin))}


def standing_in(function: Any, stand_ins: StandIns) -> Any:
    make = stand_ins.get(f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}")
    return make(function) if make else function


@functools.cache
def _chunk_defaults(forward: Any) -> list[tuple[str, int]]:
    """The names and positions of the chunk sizes that a parent need not pass."""
    parameters = enumerate(inspect.signature(forward).parameters.values())
    return [(each.name, index) for index, each in parameters if "chunk" in each.name and type(each.default) is int]


def _replaced_methods(cls: type, stand_ins: StandIns) -> tuple[tuple[str, Any], ...]:
    names = {"forward", *(key.rpartition(".")[2] for key in stand_ins)}
    methods = {name: state.own_method(cls, name) for name in sorted(names)}
    return tuple((name, new) for name, own in methods.items() if (new := standing_in(own, stand_ins)) is not own)


@functools.cache
def _watched_class(cls: Any, identity: int, replaced: tuple[tuple[str, Any], ...]) -> Any:
    """A switched class equals its own, so `identity` tells them apart."""

    def __getattribute__(self: Any, name: str) -> Any:
        if name[:2] != "__" and (watch := running.watch):
            watch.note_read(vars(self)[_PATH], self, name)
        return cls.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if running.watch:
            running.watch.refuse("its forward changes the module's state")
        cls.__setattr__(self, name, value)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Past torch's own, which would show the call to every global hook.
        watch = running.watch
        kwargs = {**{name: size for name, index, size in vars(self).get(_CHUNKS, ()) if index > len(args)}, **kwargs}
        return watch.call(vars(self)[_PATH], self, args, kwargs) if watch else self.forward(*args, **kwargs)

    methods = {each.__name__: each for each in (__getattribute__, __setattr__, __call__)}
    return type(cls)(cls.__name__, (cls,), {"__module__": cls.__module__, **methods, **dict(replaced)})
