"""An operation over many layers' weights, made from the one that is declared for a single layer.

`Operation.groups` names the inputs that each layer has for itself. In a stack, the first layer's keep their names, and
the others' are "GROUP.INDEX.NAME". So shapes, cases and tuning need not know the depth.

Where that would take too long to plan, or too much memory for the packed weights, `in_turn` repeats one layer's plan.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from trinorm.runtime.attempt import before_reference
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.plan.replay import Runner
from trinorm.runtime.plan.route import Route


@functools.cache
def stacked(operation: Operation, **depths: int) -> Operation:
    """Its inputs are the operation's, and then those of each further layer, group by group."""
    if depths.keys() != operation.groups.keys() or min(depths.values()) < 1:
        raise ValueError(f"the depths are {depths}, expected at least 1 for each of {list(operation.groups)}")
    if max(depths.values()) == 1:
        return operation

    def with_further_layers(names: Iterable[str]) -> tuple[str, ...]:
        names = tuple(names)
        further = ((group, index, own) for group, own in operation.groups.items() for index in range(1, depths[group]))
        return *names, *(f"{group}.{index}.{name}" for group, index, own in further for name in own if name in names)

    def check(inputs: Tensors, autocast: torch.dtype | None, *arguments: Any) -> Any:
        options = operation.check(inputs, autocast, *arguments)
        for group, own in operation.groups.items():
            checked = []
            for index, layer in enumerate(layers_of(inputs, group)[1:], 1):
                if (form := [_form_of(layer[name]) for name in own]) in checked:
                    continue
                checked.append(form)
                try:
                    operation.check(layer, autocast, *arguments)
                except (TypeError, ValueError) as error:
                    error.args = (f"{group}.{index}.{error}",)
                    raise
        return options

    saved = operation.saved
    return dataclasses.replace(
        operation,
        inputs=with_further_layers(operation.inputs),
        constants=with_further_layers(operation.constants),
        saved=saved and (lambda options: with_further_layers(saved(options))),
        check=check,
        stack_of=operation,
    )


def _form_of(tensor: Any) -> Any:
    """All that a check looks at."""
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return (type(tensor), tensor.shape, tensor.dtype, tensor.device) if is_dense else id(tensor)


def in_turn(operation: Operation, inputs: Tensors, options: Any) -> Any:
    """A function that runs the operation in place, on a list of one layer's `changing` inputs that are not None.

    Those must be laid out as the ones in `inputs` are. It holds its memory until it is closed.
    """

    def plan() -> Route:
        call = dataclasses.replace(operation.forward_call(inputs, options, inplace=True), changing=operation.changing)
        chosen, names = passes.route_of(operation, call, is_backward=False), operation.inputs
        slots = [at for at, name in enumerate(names) if name in operation.changing and inputs[name] is not None]

        def by_reference(held: list[Any]) -> list[Any]:
            before_reference(str(chosen.why_no_kernel))
            return [_ByReference(chosen.run, held, slots)]

        return chosen._replace(run=by_reference) if chosen.why_no_kernel else chosen

    return passes.run_cached((operation, options, "in turn"), list(inputs.values()), plan)[0]


class _ByReference(NamedTuple):
    run: Runner
    held: list[Any]
    slots: list[int]

    def __call__(self, moving: Sequence[Any]) -> None:
        for slot, tensor in zip(self.slots, moving, strict=True):
            self.held[slot] = tensor
        self.run(self.held)

    def close(self) -> None:
        self.held.clear()


def layers_of(tensors: Tensors, group: str) -> list[dict[str, Any]]:
    """For a planner or a reference: what each layer sees under plain names, which is its own and what all share."""
    first = {name: tensor for name, tensor in tensors.items() if "." not in name}
    further: dict[str, dict[str, Any]] = {}
    for full_name, tensor in tensors.items():
        if full_name.startswith(f"{group}."):
            _, index, name = full_name.split(".")
            further.setdefault(index, {})[name] = tensor
    return [first, *(first | own for own in further.values())]
