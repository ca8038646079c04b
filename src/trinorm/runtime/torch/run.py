"""Many calls of one operation between which only a few inputs change, as in a sampler's loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime.arithmetic import autocast_dtype, resolved
from trinorm.runtime.attempt import before_reference
from trinorm.runtime.internals import current_stream
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.driver import beside_captures
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.tie import NeedsGradient, tie
from trinorm.runtime.torch.tracing import are_plain_types, is_traced, needs_reference

Step = Callable[..., Sequence[Any]]


class Run:
    """Call it with the operation's `changing` inputs, in order, for its outputs. It serves one thread at a time.

    All that was prepared is freed when it is closed or dropped. Until then, the other inputs must keep their values.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self._step: Step | None = step
        self._device = device

    def __call__(self, *changing: Tensor | None) -> Sequence[Any]:
        if self._step is None:
            raise RuntimeError("this run is closed")
        return self._step(*changing)

    def close(self) -> None:
        with beside_captures(self._device):
            self._step = None

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def prepare(operation: Operation, tensors: Sequence[Any], arguments: tuple[Any, ...]) -> Run:
    """Takes what the tied function takes. Of the changing inputs, only the shapes and dtypes count."""
    inputs = dict(zip(operation.inputs, tensors, strict=True))
    options, device = operation.settle(inputs, autocast_dtype(tensors[0]), arguments), tensors[0].device
    if is_traced() or needs_reference(tensors) or not are_plain_types(map(type, tensors)) or _need_gradients(tensors):
        before_reference("a run is prepared only from plain tensors that need no gradient")
        return Run(_unprepared(operation, inputs, options), device)
    options = resolved(options, device)
    # Aliases keep the memory that a graph points at, even if a parameter is given other `data`.
    inputs = {name: None if tensor is None else tensor.detach() for name, tensor in inputs.items()}
    own = {name: _empty_like(inputs[name]) for name in operation.changing}
    try:
        repeat = passes.prepare(operation, inputs | own, options)
    except torch.OutOfMemoryError as error:
        raise passes.out_of_memory(operation, error) from error
    return Run(_stepping(own, repeat, device), device)


def _stepping(own: Tensors, repeat: Callable[[], Sequence[Any]], device: torch.device) -> Step:
    """A graph's addresses are fixed, so inputs are copied in and results out."""
    stream = device.type == "cuda" and current_stream(device.index)

    def step(*changing: Any) -> list[Any]:
        for (name, buffer), tensor in zip(own.items(), changing, strict=True):
            if _form(tensor) != _form(buffer):
                raise ValueError(f"{name} is {_form(tensor)}, expected {_form(buffer)} as when the run was prepared")
        if _need_gradients(changing):
            raise NeedsGradient("a prepared run gives no gradients; call it under torch.no_grad()")
        # Torch hands freed memory out again at once to the stream that allocated it.
        if device.type == "cuda" and current_stream(device.index) != stream:
            raise RuntimeError("a run must stay on the stream on which it was prepared")
        for buffer, tensor in zip(own.values(), changing, strict=True):
            if buffer is not None:
                buffer.copy_(tensor)
        return [None if result is None else result.clone() for result in repeat()]

    return step


def _unprepared(operation: Operation, inputs: Tensors, options: Any) -> Step:
    def step(*changing: Any) -> Sequence[Any]:
        given = {**inputs, **dict(zip(operation.changing, changing, strict=True))}
        return tie(operation)(list(given.values()), options)[: len(operation.outputs)]

    return step


def _need_gradients(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _empty_like(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.new_empty(tensor.shape)


def _form(tensor: Any) -> Any:
    return (tuple(tensor.shape), tensor.dtype, tensor.device) if isinstance(tensor, Tensor) else tensor
