"""An operation's two passes over plain tensors, as routes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trinorm.runtime.arithmetic import product_flags, resolved
from trinorm.runtime.attempt import before_reference
from trinorm.runtime.backend import backend_setting, invariance_setting
from trinorm.runtime.device import device_facts
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.cache import cached, describe
from trinorm.runtime.plan.record import Call, Shape, Tensors
from trinorm.runtime.plan.replay import Runner
from trinorm.runtime.plan.route import Route, route
from trinorm.runtime.torch.overlap import check_writable
from trinorm.runtime.verify.random_pass import RandomPass


def forward(operation: Operation, inputs: Tensors, options: Any, *, training: bool, inplace: bool) -> Route:
    """Its results are the outputs, and then what is kept."""
    options = resolved(options, _device(inputs))
    call = operation.forward_call(inputs, options, training=training, inplace=inplace)
    chosen = route_of(operation, call, is_backward=False)
    if chosen.why_no_kernel:
        chosen = chosen._replace(run=_announced(chosen.run, chosen.why_no_kernel))
    if not inplace:
        return chosen
    return chosen._replace(run=_guarded(chosen.run, operation.inputs, list(operation.overwritten(inputs).values())))


def backward(operation: Operation, given: Tensors, options: Any, wanted: Mapping[str, Shape | None]) -> Route:
    """Its results are each input's gradient."""
    call = operation.backward_call(given, resolved(options, _device(given)), wanted)
    return route_of(operation, call, is_backward=True)


def prepare(operation: Operation, inputs: Tensors, options: Any) -> Callable[[], Sequence[Any]]:
    """Returns a function that gives the outputs for the values that the changing inputs then have."""

    def plan() -> Route:
        call = dataclasses.replace(operation.forward_call(inputs, options), changing=operation.changing)
        chosen = route_of(operation, call, is_backward=False)
        if chosen.why_no_kernel is None:
            return chosen
        return chosen._replace(run=_announced(lambda held: [lambda: chosen.run([*held])], chosen.why_no_kernel))

    [repeat], count = run_cached((operation, options, "run"), list(inputs.values()), plan), len(operation.outputs)
    return lambda: repeat()[:count]


def route_of(operation: Operation, call: Call, *, is_backward: bool) -> Route:
    def similar() -> list[RandomPass]:
        cases = operation.cases.like(call.given, call.options)
        return [RandomPass(operation.stack_of or operation, case, is_backward) for case in cases]

    return route(call, device_facts(_device(call.given)), similar)


def run_cached(identity: tuple[Any, ...], tensors: list[Any], plan: Callable[[], Route]) -> list[Any]:
    """Run on these tensors what `plan` gives for them. `identity` is all else that it depends on."""
    key = (identity, product_flags(), backend_setting(), invariance_setting(), *describe(tensors))
    run = cached(key)
    if run is None:
        chosen = plan()
        chosen.keep(key, run := chosen.run)
    return run(tensors)


def out_of_memory(operation: Operation, error: Exception) -> Exception:
    return torch.OutOfMemoryError(
        f"{operation.name} ran out of memory, and changed nothing. {operation.remedy} {error}"
    )


def _device(tensors: Tensors) -> torch.device:
    return next(tensor.device for tensor in tensors.values() if tensor is not None)


def _announced(reference: Runner, why_no_kernel: str) -> Runner:
    def run(held: list[Any]) -> list[Any]:
        before_reference(why_no_kernel)
        return reference(held)

    return run


def _guarded(run: Runner, names: Sequence[str], targets: Sequence[str]) -> Runner:
    def run_in_place(held: list[Any]) -> list[Any]:
        others = dict(zip(names, held, strict=True))
        written = [others[name] for name in targets]
        for name in targets:
            check_writable(name, others.pop(name), others)
        results = run(held)
        torch.autograd.graph.increment_version(written)
        return results

    return run_in_place
