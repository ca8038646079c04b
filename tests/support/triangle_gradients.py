"""Gradients of the triangle update: ours, eager PyTorch's and exact ones."""

import re

import torch
from torch.utils._pytree import tree_map

import trinorm
from support.accuracy import assert_as_accurate, relative_error
from support.triangles import cast, definition, random_weights
from trinorm.ops.triangle_multiply.weights import NAMES
from trinorm.runtime.plan.launch import recording


def draw(length, width, hidden, device, *, batch=(1,), dtype=torch.float32, gate="after", bias=True):
    """x, weights, a mask with zeros and fractions, and an upstream gradient."""
    x, dy = torch.randn(2, *batch, length, length, width, device=device, dtype=dtype)
    mask = torch.randint(0, 5, (*batch, length, length), device=device).to(dtype) / 4
    return x.clone(), random_weights(width, hidden, gate=gate, bias=bias, dtype=dtype, device=device), mask, dy.clone()


def trainable(x, weights):
    """Fresh leaves, and the same by name."""
    x, weights = tree_map(lambda tensor: tensor.detach().requires_grad_(), (x, weights))
    return x, weights, {"x": x} | {name: w for name in NAMES if (w := getattr(weights, name)) is not None}


def gradients(function, x, weights, mask, dy, **options):
    x, weights, leaves = trainable(x, weights)
    y = function(x, weights, mask, **options)
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype)), strict=True))


def exact_gradients(x, weights, mask, dy, **options):
    return gradients(definition, x.double(), cast(weights, torch.float64), mask, dy, **options)


def stages_in(records):
    return {re.sub("(_streamed)?(_hopper)?_kernel$", "", launch.name) for launch, _ in records}


def has_backward(stages):
    """Whether these include the backward kernels, resident or streamed."""
    return stages >= {"finish_backward", "project_backward"} or stages >= {"gated_backward", "linear"}


def fused_gradients(x, weights, mask, dy, function=trinorm.triangle_multiply, **options):
    with recording() as records:
        result = gradients(function, x, weights, mask, dy, **options)
    assert has_backward(stages_in(records)), "the backward kernels did not run"
    return result


def assert_gradients_are_accurate(x, weights, mask, dy, *, autocast=None, memory=None, **options):
    def under_autocast(function):
        return torch.autocast(x.device.type, autocast)(function) if autocast else function

    ours = fused_gradients(x, weights, mask, dy, under_autocast(trinorm.triangle_multiply), memory=memory, **options)
    eager = gradients(under_autocast(definition), x, weights, mask, dy, **options)
    assert_all_as_accurate(ours, eager, exact_gradients(x, weights, mask, dy, **options), autocast or x.dtype)


def assert_all_as_accurate(ours, eager, exact, arithmetic):
    """A few channels carry most of a vector's gradient, so its largest error is a handful of draws.

    Between sound roundings it differs more than twofold for one seed in a hundred. So the vectors' largest errors are
    judged together, and their L2 errors both together and one by one.
    """
    vectors = [name for name, gradient in exact.items() if gradient.dim() == 1]
    for name in exact:
        if name in vectors:
            factor = (1.1 if arithmetic.itemsize == 2 else 4) + 4 / len(exact[name]) ** 0.5
            limit = max(factor * relative_error(eager[name], exact[name]), torch.finfo(arithmetic).eps / 2)
            assert relative_error(ours[name], exact[name]) <= limit, name
            assert ours[name].dtype == eager[name].dtype, name
        else:
            assert_as_accurate(ours[name], eager[name], exact[name], arithmetic=arithmetic, name=name)
    joined = (torch.cat([named[name] for name in vectors]) for named in (ours, eager, exact))
    assert_as_accurate(*joined, arithmetic=arithmetic, name="the vectors")


def assert_same(actual, expected, tolerance=0.0):
    """Gradients by name: the same bits, or within a relative L2 error."""
    assert actual.keys() == expected.keys()
    for name, gradient in actual.items():
        error = (gradient.double() - expected[name].double()).norm()
        assert error <= tolerance * expected[name].double().norm(), f"{name} is off by {error:.3e}"
