"""The steps of the forward and backward passes. Once the bias is known, the rows are independent of each other."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.pairs import batched, batched_mask, batched_scale
from trinorm.blocks.rows.weight_gradient import weight_gradient
from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.steps import attend, attend_backward, require_own_kernels
from trinorm.ops.attention.triton.copy import copy_into, with_aligned_rows
from trinorm.ops.attention.triton.mask import read_mask
from trinorm.ops.triangle_attention.packing import SLACK, Packed, pack_weights
from trinorm.ops.triangle_attention.reference import Options, oriented, split_heads
from trinorm.ops.triangle_attention.stages import finish, project
from trinorm.ops.triangle_attention.triton.finish_backward import finish_backward
from trinorm.ops.triangle_attention.triton.project_backward import project_backward
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div, round_up

# The most that a block of rows may take for its q, k, v and result: in place, and with memory="low".
_IN_PLACE_BYTES, _LOW_BYTES = 4 << 30, 1 << 30


class Rows(NamedTuple):
    """Some rows of a call's tensors, as `[batch, row, column, channel]`, with attention along the rows."""

    x: Tensor
    mask: Tensor | None  # it has no channels
    scale: Tensor | None
    y: Tensor  # in the backward pass, its gradient
    dx: Any

    def cut(self, rows: slice) -> "Rows":
        return Rows(*[None if tensor is None else tensor[:, rows] for tensor in self])  # type: ignore[arg-type]


class Attended(NamedTuple):
    qkv: Tensor
    out: Tensor
    statistics: Tensor


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    whole, packed = _prepare(plan, given, results["y"], None, options)
    plan.write_back(results["y"], oriented(whole.y, options))
    blocks = _blocks(whole, packed, inplace=results["y"] is given["x"])
    longest = max(map(whole.cut, blocks), key=lambda rows: rows.x.shape[1])
    buffers = _new_attended(plan, longest, packed) if results["qkv"] is None else _kept(results, whole)
    # With one block, one reading of x gives the bias too.
    bias = _bias(plan, given, results["pair"], whole, packed, buffers.qkv if len(blocks) == 1 else None)
    for rows in map(whole.cut, blocks):
        attended = _fitted(buffers, rows)
        if len(blocks) > 1:
            project(plan, rows.x, packed, attended.qkv, None)
        problem = _problem(plan, rows, attended.qkv, bias, options)
        attend(plan, problem, split_heads(attended.out, options.heads), attended.statistics)
        finish(plan, rows.x, attended.out, rows.scale, packed, rows.y)


def backward(plan: Plan, given: Tensors, gradients: Tensors, options: Options) -> None:
    x = given["x"]
    dx = plan.new(x.shape, x.dtype) if gradients["x"] is None else gradients["x"]
    whole, packed = _prepare(plan, given, given["grad_y"], dx, options)
    sums, blocks, hidden = Sums(plan, packed, gradients), _blocks(whole, packed, inplace=False), packed.hidden
    has_pair = "pair" in packed.spans
    pair_columns = len(packed.maps) - SLACK - 4 * hidden if has_pair else 0
    if options.low_memory:
        bias = _bias(plan, given, None, whole, packed, None)
    else:
        bias = _as_bias(plan, given["pair" if has_pair else "bias"], whole, packed)

    for rows in map(whole.cut, blocks):
        attended = _new_attended(plan, rows, packed) if options.low_memory else _kept(given, rows, plan)
        if options.low_memory:
            project(plan, rows.x, packed, attended.qkv, None)
        problem = _problem(plan, rows, attended.qkv, bias, options)
        out = split_heads(attended.out, options.heads)
        if options.low_memory:
            attend(plan, problem, out, attended.statistics)
        d_maps = plan.new((*rows.x.shape[:3], 4 * hidden + (len(blocks) == 1) * pair_columns), packed.maps.dtype)
        dq, dk, dv, d_gate = d_maps[..., : 4 * hidden].chunk(4, -1)
        # Until attention's own gradients come, their places hold its output's gradient, and its gated output.
        sums.add_out(finish_backward(plan, rows.x, attended.out, rows.scale, rows.y, packed, dq, dk, d_gate), dk)
        dq, dk, dv = (split_heads(each, options.heads) for each in (dq, dk, dv))
        sums.add(
            "bias", attend_backward(plan, problem, (out, attended.statistics), dq, dq, (dq, dk, dv), wants_bias=True)
        )
        if has_pair and len(blocks) == 1:
            sums.spread_bias(slice(None), d_maps[..., 4 * hidden :])
        sums.add_maps(rows, d_maps, 0, rows.y if options.add_input else None)

    # The bias's gradient needs all the rows, and reaches them all.
    for block in blocks if has_pair and len(blocks) > 1 else ():
        rows = whole.cut(block)
        d_pair = plan.new((*rows.x.shape[:3], pair_columns), packed.maps.dtype)
        sums.spread_bias(block, d_pair)
        sums.add_maps(rows, d_pair, 4 * hidden, rows.dx)
    sums.write()


class Sums:
    """The gradients that are sums over the rows. Each is a tensor of fp32 shares, to which later blocks are added."""

    def __init__(self, plan: Plan, packed: Packed, gradients: Tensors) -> None:
        self.plan, self.packed, self.gradients = plan, packed, gradients
        self.shares: dict[str, Tensor] = {}

    def wants(self, *layers: str) -> bool:
        return any(self.gradients[f"{layer}_{kind}"] is not None for layer in layers for kind in ("weight", "bias"))

    def add(self, name: str, shares: Tensor | None) -> None:
        if shares is not None and self.shares.setdefault(name, shares) is not shares:
            self.plan.call(lambda total, shares: total[0].add_(shares.sum(0)), self.shares[name], shares)

    def add_out(self, upstream: Tensor, gated: Tensor) -> None:
        if self.wants("out"):
            arithmetic, has_bias = self.packed.options.arithmetic, self.packed.out_bias is not None
            weight, bias = weight_gradient(self.plan, upstream, gated, arithmetic, has_bias)
            self.add("out_weight", weight)
            self.add("out_bias", bias)

    def add_maps(self, rows: Rows, d_maps: Tensor, first: int, addend: Tensor | None) -> None:
        """Take the gradients of the packed maps from row `first` on back to x, and to the weights."""
        packed, trains = self.packed, self.wants(*self.packed.spans)
        z, norm = project_backward(
            self.plan, rows.x, d_maps, packed, first, addend, rows.dx, trains, self.wants("norm")
        )
        self.add("norm", norm)
        if z is not None:
            both = weight_gradient(self.plan, d_maps, z, packed.options.arithmetic, packed.map_biases is not None)
            for name, span in packed.spans.items():
                for kind, shares in zip(("weight", "bias"), both, strict=True):
                    if shares is not None and first <= span.start < first + d_maps.shape[3]:
                        self.add(f"{name}_{kind}", shares[:, span.start - first : span.stop - first])

    def spread_bias(self, rows: slice, d_pair: Tensor) -> None:
        """Write these rows of the bias's gradient as that of the pair map."""
        shares = self.shares["bias"]
        if len(shares) > 1:
            self.shares["bias"] = self.plan.new(shares[:1].shape, torch.float32)
            add_shares(self.plan, [(shares.flatten(1), self.shares["bias"].view(-1))])
        total = self.shares["bias"].mT if self.packed.options.transpose_bias else self.shares["bias"]
        copy_into(self.plan, total.movedim(2, -1)[:, :, rows], d_pair[None], "ieee")

    def write(self) -> None:
        shares = dict(self.shares)
        # These shift all the logits of a softmax alike, so their sums would be nothing but rounding.
        for name in ("key_bias", "pair_bias"):
            if self.gradients[name] is not None:
                del shares[name]
                self.plan.call(Tensor.zero_, self.gradients[name])
        if "norm" in shares:
            shares["norm_weight"], shares["norm_bias"] = shares.pop("norm").unbind(1)
        parts = [(each, self.gradients[name]) for name, each in shares.items() if self.gradients[name] is not None]
        parts = [(each.flatten(1), total.view(-1)) if total.dim() > 2 else (each, total) for each, total in parts]
        add_shares(self.plan, parts)


def _prepare(plan: Plan, given: Tensors, y: Tensor, dx: Tensor | None, options: Options) -> tuple[Rows, Packed]:
    x, mask = given["x"], given["mask"]
    plan.require(torch.float64 not in (x.dtype, options.out_dtype), "the kernels take no float64")

    plan.require(given["bias"] is None or not options.transpose_bias, "a bias that is given must come transposed")
    pairs = batched(plan, x)
    others = [pairs if y is x else batched(plan, y), None if dx is None else batched(plan, dx)]
    with plan.once():
        mask = None if mask is None else oriented(batched_mask(plan, mask, x.shape)[..., None], options)[..., 0]
    scale = batched_scale(plan, given["update_scale"], x.shape)
    whole = Rows(oriented(pairs, options), mask, *(oriented(each, options) for each in (scale, *others)))
    return whole, pack_weights(plan, given, options)


def _blocks(whole: Rows, packed: Packed, *, inplace: bool) -> list[slice]:
    (batch, rows, length, _), is_low = whole.x.shape, packed.options.low_memory
    size = batch * rows * length * 4 * packed.hidden * packed.maps.itemsize
    count = max(8, ceil_div(size, _LOW_BYTES)) if is_low else ceil_div(size, _IN_PLACE_BYTES) if inplace else 1
    # Hopper's kernels take four rows together, and a short last block would turn them away from the whole call.
    groups = ceil_div(rows, 4)
    bounds = sorted({4 * (groups * index // count) for index in range(count + 1)})
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _attended_shapes(rows: Rows, hidden: int, heads: int) -> list[tuple[int, ...]]:
    batch, count, length, _ = rows.x.shape
    return [(batch, count, length, 3 * hidden), (batch, count, length, hidden), (batch, count, heads, 2, length)]


def _new_attended(plan: Plan, rows: Rows, packed: Packed) -> Attended:
    shapes = _attended_shapes(rows, packed.hidden, packed.options.heads)
    return Attended(*map(plan.new, shapes, (packed.maps.dtype, packed.maps.dtype, torch.float32)))


def _kept(tensors: Tensors, rows: Rows, plan: Plan | None = None) -> Attended:
    kept = [plan.dense(tensors[name]) if plan else tensors[name] for name in ("qkv", "attended", "statistics")]
    return Attended(*map(Tensor.view, kept, _attended_shapes(rows, kept[1].shape[-1], kept[2].shape[-3])))


def _fitted(buffers: Attended, rows: Rows) -> Attended:
    """The starts of buffers that may have room for more rows."""
    shapes = _attended_shapes(rows, buffers.out.shape[-1], buffers.statistics.shape[-3])
    return Attended(
        *[each.view(-1)[: math.prod(shape)].view(shape) for each, shape in zip(buffers, shapes, strict=True)]
    )


def _bias(plan: Plan, given: Tensors, pair: Tensor | None, whole: Rows, packed: Packed, qkv: Tensor | None) -> Tensor:
    """Project the bias into `pair` or a new buffer, unless it is given, and with it `qkv` if there is one."""
    (batch, _, length, _), options = whole.x.shape, packed.options
    if given["bias"] is not None:
        if qkv is not None:
            project(plan, whole.x, packed, qkv, None)
        return _as_bias(plan, given["bias"], whole, packed)
    shape = (batch, options.heads, length, round_up(length, 16))
    pair = plan.new(shape, packed.maps.dtype) if pair is None else pair.view(shape)
    project(plan, whole.x, packed, qkv, pair)
    return _as_bias(plan, pair, whole, packed)


def _as_bias(plan: Plan, bias: Tensor, whole: Rows, packed: Packed) -> Tensor:
    bias = plan.reshape(bias, (len(whole.x), *bias.shape[-3:]))
    bias = bias if bias.dtype == packed.maps.dtype else plan.copy(bias, packed.maps.dtype)
    return with_aligned_rows(plan, bias[..., : bias.shape[2]].mT if packed.options.transpose_bias else bias)


def _problem(plan: Plan, rows: Rows, qkv: Tensor, bias: Tensor, options: Options) -> Problem:
    q, k, v = (split_heads(each, options.heads) for each in qkv.chunk(3, -1))
    with plan.once():
        keys = read_mask(plan, rows.mask, rows.x.shape[:3])
    problem = Problem(q, k, v, bias, keys, 1 / math.sqrt(q.shape[-1]), options.arithmetic)
    require_own_kernels(plan, problem)
    return problem
