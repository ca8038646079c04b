"""A small operation for stacks and runs. A layer is `x = 2 * x @ (2 * weight) + shift`, in several steps."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from trinorm.runtime.operation import Cases, Operation
from trinorm.runtime.plan.record import Shape
from trinorm.runtime.stacks import layers_of, stacked

WIDTH = 16


@triton.jit
def sum_kernel(A, B, Out, WIDTH: tl.constexpr):
    offsets = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(Out + offsets, tl.load(A + offsets) + tl.load(B + offsets))


@triton.jit
def product_kernel(X, Weight, Out, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)
    row, weight = tl.program_id(0) * WIDTH + channel, tl.load(Weight + channel[:, None] * WIDTH + channel[None, :])
    tl.store(Out + row, tl.sum(tl.load(X + row)[:, None] * weight, 0))


class Options(NamedTuple):
    by_library: bool


def forward(plan, given, results, options):
    plan.require(plan.backend == "triton", "it has portable kernels only")
    plan.graph_owner = given["weight"]

    def added(a, b, out=None):
        out = plan.new(a.shape, a.dtype) if out is None else out
        plan.launch(sum_kernel, [len(a)], a, b, out, WIDTH=WIDTH)
        return out

    x, layers = plan.dense(given["x"]), layers_of(given, "layers")
    for layer in layers:
        with plan.once():
            weight = added(layer["weight"], layer["weight"])
        x, product = added(x, x), plan.new(x.shape, x.dtype)
        if options.by_library:
            plan.call(multiply, x, weight, product)
        else:
            plan.launch(product_kernel, [len(x)], x, weight, product, WIDTH=WIDTH)
        x = added(product, plan.dense(layer["shift"]), results["y"] if layer is layers[-1] else None)


def multiply(x, weight, out):
    torch.mm(x, weight, out=out)


def reference(inputs, options):
    x = inputs["x"]
    for layer in layers_of(inputs, "layers"):
        x = 2 * x @ (2 * layer["weight"]) + layer["shift"]
    return {"y": x}


def check(inputs, autocast, by_library):
    if inputs["weight"].shape != (WIDTH, WIDTH):
        raise ValueError(f"weight has shape {tuple(inputs['weight'].shape)}")
    return Options(by_library)


LAYER = Operation(
    name="toy_stack",
    is_private=True,
    inputs=("x", "shift", "weight"),
    options=Options,
    check=check,
    shapes=lambda inputs, options: {"y": Shape(inputs["x"].shape, inputs["x"].dtype)},
    reference=reference,
    planners=__name__,
    cases=Cases(None, None, None),
    constants=("x", "shift", "weight"),
    groups={"layers": ("weight",)},
    changing=("x",),
)


def stack(depth, device, rows=2):
    """The operation and its inputs."""
    weights = [torch.randn(WIDTH, WIDTH, device=device) / WIDTH for _ in range(depth)]
    return stacked(LAYER, layers=depth), [*(torch.randn(rows, WIDTH, device=device) for _ in range(2)), *weights]


def assert_right(y, x, shift, *weights):
    for weight in weights:
        x = 4 * x.double() @ weight.double() + shift
    torch.testing.assert_close(y, x.float(), rtol=1e-5, atol=1e-5)
