"""Stands between a model's own code and torch. It steps aside for each switched module, which gets plain tensors."""

import contextlib
import functools
import threading
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode, handle_torch_function

from trinorm.patch import state
from trinorm.patch.deferral.rules import ROW_WISE, deferred
from trinorm.patch.deferral.steps import QUERIES, Deferred, Pending, compute, name_of
from trinorm.patch.proof.shapes import tensors_in
from trinorm.patch.spare import given_away
from trinorm.runtime.internals import is_operator

# Beside the methods and operators that work in place: those that write into their tensors, or let someone else.
_WRITERS = {"__setitem__", "__set__", "batch_norm", "instance_norm", "data_ptr", "storage", "untyped_storage"}
_WRITERS |= {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__"}


class Deferral(TorchFunctionMode):
    def __init__(self, large: int, last_readers: Container[nn.Module]) -> None:
        super().__init__()
        self.pending, self._last_readers = Pending(), last_readers
        self.pending.large = large

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Compiled code would neither compute a deferred tensor nor show what it overwrites.
        operate = torch.compiler.disable(self._operate) if is_compiling() else self._operate
        return operate(func, args, kwargs or {})

    def _operate(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (name := name_of(function)) in QUERIES:
            return function(*args, **kwargs)
        outer, deferring.mode, deferring.paused = (deferring.mode, deferring.paused), None, self
        try:
            if function is switched_call:
                return self._call_module(*args)
            is_custom = is_operator(function)
            may_wait = name in ROW_WISE and not is_custom
            if may_wait and (result := deferred(self.pending, name, function, args, kwargs)) is not None:
                return result
            if self.pending and (is_custom or _writes(name, kwargs)):
                self._hand_over(args, kwargs)
            return function(*args, **kwargs)
        finally:
            deferring.mode, deferring.paused = outer

    def _call_module(self, method: Any, module: Any, args: Any, kwargs: Any) -> Any:
        if state.own_class(module) is nn.LayerNorm and len(args) == 1 and not kwargs:
            inputs = (*args, module.normalized_shape, module.weight, module.bias)
            norm = functools.partial(_normalized, method, module)
            if (result := deferred(self.pending, "layer_norm", norm, inputs, {}, F.layer_norm)) is not None:
                return result
            compute(args)
            return method(module, *args)
        with contextlib.ExitStack() as stack:
            if module in self._last_readers:
                args = [_spare(stack, module, each) if type(each) is Deferred else each for each in args]
            self._hand_over(args, kwargs)
            return method(module, *args, **kwargs)

    def _hand_over(self, args: Any, kwargs: Any) -> None:
        compute((args, kwargs))
        self.pending.shield(tensors_in((args, kwargs)))


def _spare(stack: contextlib.ExitStack, module: nn.Module, tensor: Deferred) -> Tensor:
    """Values for this module alone. If the model does read the tensor again, it is computed again."""
    stack.enter_context(given_away(module, values := tensor.step.values()))
    return values


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    is_in_place = name in _WRITERS or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return is_in_place or "out" in kwargs or bool(kwargs.get("inplace") or kwargs.get("max_norm"))


def _normalized(method: Any, module: Any, x: Tensor, shape: Any, weight: Any, bias: Any) -> Any:
    """With the weights that the module had when it was called, which may have been offloaded since."""
    as_then = object.__new__(type(module))
    vars(as_then).update(vars(module), _parameters={"weight": weight, "bias": bias})
    return method(as_then, x)


class _Deferring(threading.local):
    mode: Deferral | None = None
    paused: Deferral | None = None


deferring = _Deferring()


def switched_call(method: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Shows the call to the mode as one operation."""
    return handle_torch_function(switched_call, (), method, module, args, kwargs)


@contextlib.contextmanager
def deferral(large: int, last_readers: Container[nn.Module] = ()) -> Iterator[None]:
    """For results of more than `large` bytes. No deferred tensor outlives it, unless it ends with an error."""
    outer, deferring.mode = deferring.mode, (mode := Deferral(large, last_readers))
    try:
        with mode:
            yield
        deferring.mode = None
        mode.pending.finish()
    finally:
        deferring.mode = outer


def resumed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a switched module that runs its own code after all: the deferral that stepped aside for it goes on."""
    if is_compiling() or deferring.mode or not deferring.paused:
        return function(*args, **kwargs)
    deferring.mode = deferring.paused
    try:
        with deferring.mode:
            return function(*args, **kwargs)
    finally:
        deferring.mode = None
