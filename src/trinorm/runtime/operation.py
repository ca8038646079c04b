"""What an operation is made of. `tie` turns that into a function that PyTorch can differentiate and compile."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime.internals import with_autograd
from trinorm.runtime.plan.record import Call, Shape, Tensors

_MOST_ARGUMENTS = 64  # of one of torch's operators


@dataclass(frozen=True)
class Case:
    """One call, described. Its inputs are meta tensors, and random values are drawn for them when they are needed."""

    inputs: Tensors  # those that are absent may be left out
    arguments: tuple[Any, ...]  # as `Operation.check` takes them, or settled options
    name: str = ""
    autocast: torch.dtype | None = None
    tolerance: float | None = None  # of a result's relative error, if less than what its arithmetic allows
    leeway: float = 1.0  # a factor on the tolerance, where rounding errors are magnified


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An input of a case."""
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


@dataclass(frozen=True)
class Cases:
    """From these and the reference come tuning trials, the self-check, `trinorm check` and the registry's tests."""

    # Small calls that reach every kernel and option, for a GPU or else tiny enough for Triton's interpreter.
    # Those with a name are the ones that `trinorm check` runs.
    examples: Callable[[bool], Iterable[Case]]
    # What `trinorm tune` covers for these widths and this dtype, in every size bucket. With None, the usual ones.
    usual: Callable[[Sequence[int] | None, torch.dtype | None], Iterable[Case]]
    # Calls like the one that a pass was given, in every size bucket. The self-check takes the last, so where there are
    # Hopper kernels, that is a small one whose sizes are no multiple of a tile.
    like: Callable[[Tensors, Any], Sequence[Case]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Operation:
    """Tensors go by name. The upstream gradient of the output "y" is "grad_y", and an input's gradient has its name."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ("y",)
    # A NamedTuple of bool, int, float, str and dtype. The runtime knows three fields: `arithmetic`, `out_dtype` and
    # `low_memory`, which a pass takes when it runs out of memory. Nothing is `kept` then, and the `torch` back end is
    # checkpointed.
    options: Any
    # From the inputs, autocast's dtype or None, and the other arguments, to the options. It raises for bad ones.
    check: Callable[..., Any]
    # From the inputs and the options, to the shape of each output and each tensor in `kept`, or None if absent.
    shapes: Callable[[Tensors, Any], Mapping[str, Shape | None]]
    # From the same, to the outputs, in plain torch operations: the `torch` back end, and the source of derivatives.
    reference: Callable[[Tensors, Any], Tensors]
    # The module with the planners `forward` and `backward`. It is imported at the first call that kernels might serve.
    planners: str
    cases: Cases
    # What the forward plan leaves for the backward one. Their stand-ins are None in a call that needs no gradient.
    kept: tuple[str, ...] = ()
    # The same by plain torch operations, for a graph that was traced before it was known that no kernel would serve.
    keep: Callable[[Tensors, Any], Tensors] = lambda inputs, options: {}
    # Of the options: the inputs and outputs that are saved beside `kept`, if not just all the inputs.
    saved: Callable[[Any], tuple[str, ...]] | None = None
    # If so, from those, the upstream gradients, the options and the wanted shapes, to differentiable gradients.
    gradients: Callable[[Tensors, Any, Mapping[str, Shape | None]], Tensors] | None = None
    # The inputs to which kernels give no gradient. Where one needs it, the reference serves.
    constants: tuple[str, ...] = ()
    # In place of a backward planner: the outputs from other operations and plain torch, which autograd differentiates.
    composed: Callable[[Tensors, Any], Tensors] | None = None
    # An output that is the sum of two inputs, which reach the other outputs only through it; then those two.
    sum_of: tuple[str, str, str] | None = None
    # The input that each output overwrites in an in-place call, where that input is given.
    overwrites: Mapping[str, str] = field(default_factory=dict)
    # From the tied function, the inputs, the options and `inplace`, to the outputs, where some input is a DTensor.
    sharded: Callable[..., Sequence[Any]] | None = None
    # What to try when memory runs out.
    remedy: str = ""
    # Whether users cannot call it. What an exported program names must open for good, so an export gets its reference.
    is_private: bool = False
    # By group, the inputs that each layer of a stack has for itself. `stacks.stacked` makes the operation for a stack.
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stack_of: "Operation | None" = None
    # The inputs that change between the steps of a run. `Plan.once` marks the work that needs none of them.
    changing: tuple[str, ...] = ()

    @property
    def operator_prefix(self) -> str:
        return f"{'trinorm_private' if self.is_private else 'trinorm'}::{self.name}"

    @property
    def has_operators(self) -> bool:
        """Without them, a tracer gets the reference."""
        return self.stack_of is None and len(self.inputs) + len(self.options._fields) < _MOST_ARGUMENTS

    @property
    def trains(self) -> bool:
        """Whether it has a backward pass of its own."""
        return self.constants != self.inputs and self.composed is None

    def settle(self, inputs: Tensors, autocast: torch.dtype | None, arguments: tuple[Any, ...]) -> Any:
        return arguments if isinstance(arguments, self.options) else self.check(inputs, autocast, *arguments)

    def saved_names(self, options: Any) -> tuple[str, ...]:
        return (*(self.saved(options) if self.saved else self.inputs), *self.kept)

    def upstream_names(self) -> tuple[str, ...]:
        return tuple([f"grad_{name}" for name in self.outputs])

    def overwritten(self, inputs: Tensors) -> dict[str, str]:
        return {output: name for output, name in self.overwrites.items() if inputs[name] is not None}

    def forward_call(self, inputs: Tensors, options: Any, *, training: bool = False, inplace: bool = False) -> Call:
        shapes = self.shapes(inputs, options)
        results: dict[str, Any] = {name: shapes[name] for name in self.outputs}
        results |= {name: shapes[name] if training else None for name in self.kept}
        results |= self.overwritten(inputs) if inplace else {}
        keeps = any(results[name] for name in self.kept)

        def reference(inputs: Tensors, options: Any) -> Tensors:
            return {**self.reference(inputs, options), **(self.keep(inputs, options) if keeps else {})}

        return Call(self.name, f"{self.planners}:forward", reference, inputs, results, options, training)

    def backward_call(self, given: Tensors, options: Any, wanted: Mapping[str, Shape | None]) -> Call:
        def reference(given: Tensors, options: Any) -> Tensors:
            with torch.no_grad():
                return self.differentiate(given, options, wanted)

        return Call(f"{self.name}'s backward", f"{self.planners}:backward", reference, given, wanted, options)

    def differentiate(self, given: Tensors, options: Any, wanted: Mapping[str, Shape | None]) -> Tensors:
        """The wanted gradients by plain torch operations. In grad mode they can be differentiated again."""
        if self.gradients:
            return self.gradients(given, options, wanted)
        differentiable, names = torch.is_grad_enabled(), [name for name, shape in wanted.items() if shape]
        upstream = {name: given[f"grad_{name}"] for name in self.outputs if given[f"grad_{name}"] is not None}

        def gradients() -> Sequence[Tensor]:
            # Each place gets a tensor of its own, or one that is passed twice would get both gradients twice.
            inputs = {name: _own(given[name], differentiable) for name in self.inputs}
            leaves = [inputs[name].requires_grad_() for name in names]
            outputs = self.reference(inputs, options)
            reached = [outputs[name] for name in upstream]
            return torch.autograd.grad(reached, leaves, list(upstream.values()), create_graph=differentiable)

        results = gradients() if differentiable else with_autograd(gradients, given[self.inputs[0]].device)
        return {name: gradient.contiguous() for name, gradient in zip(names, results, strict=True)}


def _own(tensor: Tensor | None, differentiable: bool) -> Any:
    return tensor if tensor is None else tensor.view_as(tensor) if differentiable else tensor.detach()
