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
from trinorm.runtime.plan.replay import RanOutMidway, Runner
from trinorm.runtime.plan.route import Route, route
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch.overlap import check_writable
from trinorm.runtime.verify.random_pass import RandomPass


def forward(
    operation: Operation, inputs: Tensors, options: Any, *, training: bool, inplace: bool, is_operator: bool = False
) -> Route:
    """Its results are the outputs, and then what is kept. The low-memory path keeps nothing."""
    options = resolved(options, _device(inputs))
    call = operation.forward_call(inputs, options, training=training, inplace=inplace)
    chosen = route_of(operation, call, is_backward=False)
    if chosen.why_no_kernel:
        chosen = chosen._replace(run=_announced(chosen.run, chosen.why_no_kernel))
    if inplace:
        targets = list(operation.overwritten(inputs).values())
        chosen = chosen._replace(run=_guarded(chosen.run, operation.inputs, targets))
    keeps = training and bool(operation.kept)
    # A traced graph has fixed what is kept.
    if not _has_lower_path(chosen, options) or (keeps and is_operator):
        return chosen
    low = options._replace(low_memory=True)

    def plan(tensors: Tensors) -> Route:
        return forward(operation, tensors, low, training=training, inplace=inplace)

    identity = (operation, low, training, inplace)
    return _or_else(chosen, operation.inputs, (), identity, plan, lambda: not (keeps and _is_checkpointed()))


def backward(operation: Operation, given: Tensors, options: Any, wanted: Mapping[str, Shape | None]) -> Route:
    """Its results are each input's gradient."""
    options = resolved(options, _device(given))
    if hasattr(options, "low_memory") and operation.kept and all(given[name] is None for name in operation.kept):
        options = options._replace(low_memory=True)  # as the forward pass had to
    chosen = route_of(operation, operation.backward_call(given, options, wanted), is_backward=True)
    if not _has_lower_path(chosen, options):
        return chosen
    low = options._replace(low_memory=True)
    identity = (operation, low, *wanted.values())
    return _or_else(
        chosen, list(given), operation.kept, identity, lambda saved: backward(operation, saved, low, wanted)
    )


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
    effect = "may have overwritten a part of its input" if isinstance(error, RanOutMidway) else "changed nothing"
    return torch.OutOfMemoryError(f"{operation.name} ran out of memory, and {effect}. {operation.remedy} {error}")


def _has_lower_path(chosen: Route, options: Any) -> bool:
    return chosen.why_no_kernel is None and not getattr(options, "low_memory", True)


def _or_else(
    chosen: Route,
    names: Sequence[str],
    dropped: Sequence[str],
    identity: tuple[Any, ...],
    plan: Callable[[Tensors], Route],
    may_retry: Callable[[], bool] = lambda: True,
) -> Route:
    """If it runs out of memory, what `plan` gives runs instead, without the `dropped` tensors. Each call tries anew."""
    first, unused = chosen.run, [index for index, name in enumerate(names) if name in dropped]

    def run(held: list[Any]) -> list[Any]:
        tensors = held.copy()
        for index in unused:
            tensors[index] = None
        try:
            return first(held)
        except torch.OutOfMemoryError as error:
            if isinstance(error, RanOutMidway) or not may_retry():
                raise
        # Only out here is the traceback gone, and with this list, the last hold on the first try's buffers.
        held.clear()
        return run_cached(identity, tensors, lambda: plan(dict(zip(names, tensors, strict=True))))

    return chosen._replace(run=run)


def _is_checkpointed() -> bool:
    """Whether hooks take the saved tensors. A checkpoint's would find other ones when it makes the pass again."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError as error:
        raise_if_interruption(error)
        return True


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
