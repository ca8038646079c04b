"""The two passes of `biased_attention`, which lay its tensors out as the kernels take them."""

import math

import torch
from torch import Tensor

from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.reference import Options
from trinorm.ops.attention.steps import attend, attend_backward, require_own_kernels
from trinorm.ops.attention.triton.copy import as_operand
from trinorm.ops.attention.triton.mask import read_mask
from trinorm.runtime.plan.record import Plan, Tensors


class Lines:
    """Merges the leading dimensions into two: the *rows*, which share a bias, and the *batch*, which is the others."""

    def __init__(self, plan: Plan, q: Tensor, bias: Tensor, *, wants_bias: bool) -> None:
        self.plan, self.leading = plan, q.shape[:-3]
        bias, axes = bias[(None,) * (q.dim() - bias.dim())], range(len(self.leading))
        # An expanded bias has a gradient for each of its copies.
        shared = [axis for axis in axes if bias.shape[axis] == 1 or (bias.stride(axis) == 0 and not wants_bias)]
        self.order = [*(axis for axis in axes if axis not in shared), *shared, -3, -2, -1]
        self.sizes = tuple(math.prod(q.shape[axis] for axis in axes if (axis in shared) == is_row) for is_row in (0, 1))
        first = bias[tuple(slice(0, 1) if axis in shared else slice(None) for axis in axes)]
        self.bias = plan.reshape(first, (self.sizes[0], *bias.shape[-3:]))
        self._unwritten: list[tuple[Tensor, Tensor]] = []

    def read(self, tensor: Tensor) -> Tensor:
        ordered = tensor.expand(*self.leading, *(1, 1, 1, *tensor.shape)[-3:]).permute(self.order)
        return self.plan.reshape(ordered, (*self.sizes, *ordered.shape[-3:]))

    def target(self, result: Tensor) -> Tensor:
        """A contiguous tensor to write this result to, until `finish`."""
        ordered = result.permute(self.order)
        if not ordered.is_contiguous():
            self._unwritten.append((ordered, ordered := self.plan.new(ordered.shape, result.dtype)))
        return ordered.view(*self.sizes, *ordered.shape[-3:])

    def finish(self) -> None:
        for result, written in self._unwritten:
            self.plan.call(Tensor.copy_, result, written)


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    lines = Lines(plan, given["q"], given["bias"], wants_bias=False)
    problem = _problem(plan, lines, given, options)
    statistics = None if results["statistics"] is None else lines.target(results["statistics"])
    attend(plan, problem, lines.target(results["y"]), statistics)
    lines.finish()


def backward(plan: Plan, given: Tensors, gradients: Tensors, options: Options) -> None:
    d_bias = gradients["bias"]
    lines = Lines(plan, given["q"], given["bias"], wants_bias=d_bias is not None)
    problem = _problem(plan, lines, given, options)
    dq, dk, dv = (None if gradients[name] is None else lines.target(gradients[name]) for name in "qkv")
    if (dk is None) != (dv is None):
        unused = plan.new(problem.k.shape, problem.k.dtype)
        dk, dv = (unused if each is None else each for each in (dk, dv))
    kept = lines.read(given["y"]), plan.dense(lines.read(given["statistics"]))
    # Each tile of dq is written after the last reading of the same tile of the operand.
    operand = dq if dq is not None and dq.dtype == problem.q.dtype else plan.new(problem.q.shape, problem.q.dtype)
    upstream = lines.read(given["grad_y"])
    shares = attend_backward(plan, problem, kept, upstream, operand, (dq, dk, dv), wants_bias=d_bias is not None)
    lines.finish()
    if shares is not None and shares[0].numel() == d_bias.numel():
        add_shares(plan, [(shares.flatten(1), d_bias.view(-1))])
    elif shares is not None:
        plan.call(
            lambda shares, total: total.copy_(shares.sum_to_size(total.shape)), shares, d_bias.view(lines.bias.shape)
        )


def _problem(plan: Plan, lines: Lines, given: Tensors, options: Options) -> Problem:
    is_double = any(given[name].dtype == torch.float64 for name in ("q", "k", "v", "bias"))
    plan.require(not is_double, "the kernels take no float64")
    (batch, rows), (heads, queries), keys = lines.sizes, given["q"].shape[-3:-1], given["k"].shape[-2]
    q, k, v = (as_operand(plan, lines.read(given[name]), options.arithmetic) for name in "qkv")
    mask = None if given["mask"] is None else lines.read(given["mask"])[:, :, 0, 0].expand(batch, rows, keys)
    kept = read_mask(plan, mask, (batch, rows, keys), is_additive=options.additive_mask)
    problem = Problem(q, k, v, lines.bias.expand(batch, heads, queries, keys), kept, options.scale, options.arithmetic)
    require_own_kernels(plan, problem)
    return problem
