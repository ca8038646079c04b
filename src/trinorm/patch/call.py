"""One call of a switched module, as a recipe sees it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.patch.proof.shapes import mapped
from trinorm.patch.summary import RAN_FUSED, RAN_ON_TORCH
from trinorm.runtime.attempt import attempt
from trinorm.runtime.backend import device_obstacle, requested_backend
from trinorm.runtime.device import device_facts

# A method's arguments by name, defaults included.
Inputs = Mapping[str, Any]


class Declined(NamedTuple):
    """Why a call is one for the module's own code."""

    reason: str
    needs_children: bool = False  # a child is hooked, adapted or replaced, which the model's kernels would miss


NOT_PLAIN = Declined("an input or a weight is not a plain tensor")
CHANGED = Declined("an attribute has changed since patch")
OTHER_ARGUMENTS = Declined("the call does not fit its signature")
OTHER_SHAPES = Declined("the shapes are not the operation's")


class Manner(NamedTuple):
    """What the module's own code does in calls of one form, beyond the formula."""

    dtype: torch.dtype  # of its result
    details: tuple[int, ...] = ()  # their meaning is the recipe's

    def as_text(self) -> str:
        return " ".join([str(self.dtype).removeprefix("torch."), *map(str, self.details)])


def read_manner(text: str) -> Manner:
    words = text.split()
    return Manner(getattr(torch, words[0]), tuple([int(word) for word in words[1:]]))


def kernel_obstacle(device: torch.device) -> str | None:
    """Why no call on this device can be served, whatever its shapes."""
    if device.type not in ("cuda", "cpu"):
        return f"there are no kernels for {device.type} tensors"
    return device_obstacle("triton", device_facts(device)) if requested_backend() == "auto" else None


class Unserved(Exception):
    """No kernel serves a launch. Nothing has run."""


class Call:
    outcome = RAN_FUSED, ""  # until a launch runs no kernel of trinorm's

    guards: Any = None  # under which a real call was proved

    def __init__(
        self, module: Any, given: Inputs, weights: dict[str, dict[str, Tensor]], manner: Manner, needs_gradient: bool
    ) -> None:
        self.module, self.given, self.manner, self.needs_gradient = module, given, manner, needs_gradient
        self.weights = weights  # for each group of the recipe's sources, by role

    def launch(self, operation: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Call one of trinorm's operations."""
        y, why_not = attempt(operation, x, *args, **kwargs)
        if why_not is not None:
            self.outcome = RAN_ON_TORCH, why_not
        if y is None:
            raise Unserved(why_not)
        return y


class _Opaque(Tensor):
    """The operations answer a subclass that they do not know with their reference."""


class CallByReference(Call):
    """Compiles and launches nothing."""

    def launch(self, operation: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = operation(x.as_subclass(_Opaque), *args, **kwargs)
        return x if kwargs.get("inplace") else mapped(lambda each: each.as_subclass(Tensor), y)
