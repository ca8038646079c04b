"""An operation over many layers' weights, made from the one that is declared for a single layer.

`Operation.groups` names the inputs that each layer has for itself. In a stack, the first layer's keep their names, and
the others' are "GROUP.INDEX.NAME". So shapes, cases and tuning need not know the depth.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch

from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Tensors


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
        for group in operation.groups:
            for index, layer in enumerate(layers_of(inputs, group)[1:], 1):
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


def layers_of(tensors: Tensors, group: str) -> list[dict[str, Any]]:
    """For a planner or a reference: what each layer sees under plain names, which is its own and what all share."""
    first = {name: tensor for name, tensor in tensors.items() if "." not in name}
    further: dict[str, dict[str, Any]] = {}
    for full_name, tensor in tensors.items():
        if full_name.startswith(f"{group}."):
            _, index, name = full_name.split(".")
            further.setdefault(index, {})[name] = tensor
    return [first, *(first | own for own in further.values())]
