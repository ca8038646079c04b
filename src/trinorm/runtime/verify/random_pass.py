"""One pass of a case on random tensors, with the results to expect of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime.arithmetic import dtype_name, resolved
from trinorm.runtime.operation import Case, Operation
from trinorm.runtime.plan.cache import describe
from trinorm.runtime.plan.record import Call, Shape, Tensors

# The largest relative L2 error of a right result, by the coarsest arithmetic or dtype on its way.
TOLERANCES = {"bfloat16": 1.5e-2, "float16": 3e-3, "tf32": 3e-3, "ieee": 1e-5, "float32": 1e-5}


def scratch(*shape: int, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """Normal random values, drawn without touching the global random state."""
    if device.type == "meta":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype, device=device, generator=torch.Generator(device).manual_seed(seed))


def draw(operation: Operation, case: Case, device: torch.device) -> dict[str, Any]:
    """Every input, with values of the kind that its name implies."""
    return {name: _draw(name, case.inputs.get(name), device, seed) for seed, name in enumerate(operation.inputs)}


def _draw(name: str, like: Tensor | None, device: torch.device, seed: int) -> Tensor | None:
    if like is None or device.type == "meta":
        return like
    values = scratch(like.untyped_storage().size() // like.itemsize, dtype=torch.float32, device=device, seed=seed)
    if name == "mask":
        values = values > -1
    elif like.dtype == torch.int32:
        # Indices, some of which are out of range.
        values = values.abs() * max(2, like.shape[-1] / 16)
    elif name.endswith("weight"):
        values = values / like.shape[1] ** 0.5 if like.dim() == 2 else 1 + values / 4
    return values.to(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


def widened(tensors: Tensors, options: Any, dtype: torch.dtype) -> tuple[dict[str, Any], Any]:
    """The same call with all its values and arithmetic in fp32 or float64."""
    exact = {"arithmetic": "float64" if dtype == torch.float64 else "ieee", "out_dtype": dtype}
    return (
        {name: t.to(dtype) if t is not None and t.is_floating_point() else t for name, t in tensors.items()},
        options._replace(**{name: value for name, value in exact.items() if name in options._fields}),
    )


def relative_error(actual: Tensor, exact: Tensor) -> float:
    if actual.shape != exact.shape:
        raise ValueError(f"the result has shape {tuple(actual.shape)}, expected {tuple(exact.shape)}")
    return float((actual.detach().double() - exact).norm() / exact.norm())


def evaluate(
    operation: Operation, inputs: Tensors, options: Any, training: bool, run: Callable[..., Any] | None = None
) -> dict[str, Tensor]:
    """The outputs of `run(tensors, options)` or else of the reference, and in training every input's gradient too."""
    inputs = {name: tensor if tensor is None else tensor.detach() for name, tensor in inputs.items()}
    names = [name for name, tensor in inputs.items() if tensor is not None and name not in operation.constants]
    leaves = [inputs[name].requires_grad_() for name in names if training]
    if run is None:
        outputs = operation.reference(inputs, options)
    else:
        outputs = dict(zip(operation.outputs, run(list(inputs.values()), options), strict=False))
    outputs = {name: outputs[name] for name in operation.outputs if outputs[name] is not None}
    if not training:
        return outputs
    # Every dtype holds these exactly, or nearly so.
    upstream = [
        scratch(*output.shape, dtype=torch.bfloat16, device=output.device, seed=100 + index).to(output.dtype)
        for index, output in enumerate(outputs.values())
    ]
    gradients = torch.autograd.grad(list(outputs.values()), leaves, upstream)
    return {name: output.detach() for name, output in outputs.items()} | dict(zip(names, gradients, strict=True))


@dataclass(frozen=True)
class RandomPass:
    operation: Operation
    case: Case
    is_backward: bool

    @property
    def identity(self) -> tuple[Any, ...]:
        inputs = [self.case.inputs.get(name) for name in self.operation.inputs]
        return self.operation, self.is_backward, self.case.arguments, self.case.autocast, *describe(inputs)

    def call(self, device: torch.device) -> Call:
        """On the meta device it serves for planning and compiling alone."""
        operation, inputs = self.operation, draw(self.operation, self.case, device)
        options = resolved(operation.settle(inputs, self.case.autocast, self.case.arguments), device)
        if not self.is_backward:
            return operation.forward_call(inputs, options)
        forward = operation.forward_call(inputs, options, training=True)
        drawn = {
            name: scratch(*shape.sizes, dtype=shape.dtype, device=device, seed=100 + seed)
            for seed, (name, shape) in enumerate(forward.results.items())
            if isinstance(shape, Shape) and (device.type == "meta" or name in operation.outputs)
        }
        made = {**inputs, **(drawn if device.type == "meta" else forward.reference(inputs, options))}
        given = {name: made.get(name) for name in operation.saved_names(options)}
        given |= {f"grad_{name}": drawn.get(name) for name in operation.outputs}
        unwanted = (*operation.constants, *(operation.sum_of or ())[2:])
        wanted = {
            name: None if tensor is None or name in unwanted else Shape(tensor.shape, tensor.dtype)
            for name, tensor in inputs.items()
        }
        return operation.backward_call(given, options, wanted)

    def tolerance(self, call: Call) -> float:
        dtypes = [shape.dtype for shape in call.results.values() if isinstance(shape, Shape)]
        names = [getattr(call.options, "arithmetic", "float32"), *map(dtype_name, dtypes)]
        return self.case.leeway * (self.case.tolerance or max(TOLERANCES.get(name, 0.0) for name in names))

    def expected(self, call: Call) -> list[Tensor | None]:
        """In the order of the call's results."""
        exact = call.reference(*widened(call.given, call.options, torch.float32))
        return [exact[name].float() if shape else None for name, shape in call.results.items()]


def worst_error(results: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> tuple[int, float]:
    """The index and the relative L2 error of the worst result.

    A gradient that cancels, as that of a bias before a softmax does, is nothing but rounding. So none counts as smaller
    than a fiftieth of the largest that has as many dimensions.
    """
    sizes = {index: float(exact.norm()) for index, exact in enumerate(expected) if exact is not None}
    errors = {}
    for index, size in sizes.items():
        result, exact = results[index], expected[index]
        assert exact is not None
        peers = [other for at, other in sizes.items() if expected[at].dim() == exact.dim()]  # type: ignore[union-attr]
        distance = math.nan if result is None else float((result.float() - exact).norm())
        errors[index] = math.inf if math.isnan(distance) else distance / max(size, max(peers) / 50, 1e-30)
    return max(errors.items(), key=lambda item: item[1])
