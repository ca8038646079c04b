"""The steps of the forward and backward passes, around one large product.

For tokens i and j, sequences s, and hidden channels c and d, that is `left[(i, c), s] @ right[(d, j), s].T`. Both
factors are dense along the sum, as tensor cores want them, and the result `[i, (c, d), j]` has a pair's channels
evenly spaced.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import torch
from torch import Tensor

from trinorm.blocks.pairs import batched, batched_mask
from trinorm.blocks.product import multiply
from trinorm.blocks.rows.linear import linear
from trinorm.blocks.rows.maps import Map
from trinorm.blocks.rows.norm import convert
from trinorm.blocks.rows.normed_maps import NormedMaps
from trinorm.blocks.rows.packing import Linear, linears_of, packed, padded
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.sums import Sums
from trinorm.blocks.rows.tilings import Key, candidates
from trinorm.blocks.rows.views import lines, pairs, planes
from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.outer_product_mean.reference import Options
from trinorm.ops.outer_product_mean.triton.count import factors_of
from trinorm.ops.outer_product_mean.triton.finish import finish
from trinorm.ops.portable import require_kernels
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import even_slices, next_power_of_two, round_up
from trinorm.tuning.tunable import Tunable

# The most that a block of each factor, and of their product, may take: by default, and with memory="low".
BLOCK_BYTES = {False: 256 << 20, True: 64 << 20}

_OUT_BACKWARD = Tunable("outer_product_mean.out_backward", Key, candidates)


class Product:
    """What both passes share. The alignment is held tokens first, `[B, N, S, C]`."""

    def __init__(self, plan: Plan, given: Tensors, options: Options, out: Linear) -> None:
        require_kernels(plan, {name: given[name] for name in ("m", "residual")})
        self.plan, self.arithmetic, self.dtype = plan, options.arithmetic, operand_dtype(options.arithmetic)
        m, mask = batched(plan, given["m"]), batched_mask(plan, given["mask"], given["m"].shape)
        self.m, self.mask = m.transpose(1, 2), None if mask is None else mask.mT
        self.hidden, self.block_size = len(given["left_weight"]), BLOCK_BYTES[options.low_memory] // self.dtype.itemsize
        self.maps = NormedMaps(plan, self.arithmetic, given, "norm", ("left", "right"), options.eps)
        self.linears = packed(plan, self.arithmetic, {**linears_of(given, "left", "right"), "out": out})
        # About the root of the depth, so that neither the sum of all sequences nor that of one leaves fp16's range.
        self.scale = 1 / next_power_of_two(math.isqrt(m.shape[1])) if self.dtype == torch.float16 else 1.0
        self.factors = factors_of(plan, mask, m, self.scale, options)

    def sides(self, tokens: int, depth: int, spaces: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Room for the left and the right factor, each as `[H, 1, token, sequence]`."""
        size = self.hidden * tokens * depth
        left, right = (self.plan.new((2, size), self.dtype) if spaces is None else spaces)[:, :size]
        return left.view(1, tokens, self.hidden, depth).permute(2, 0, 1, 3), right.view(self.hidden, 1, tokens, depth)

    def project(self, at: tuple[slice, ...], **sides: Tensor) -> None:
        m = self.m[at]
        rows = Rows.of_pairs(self.plan, self.arithmetic, m, next(iter(sides.values())))
        results = [(self.linears[name], lines(side).for_products()) for name, side in sides.items()]
        self.maps.apply(rows, pairs(m), results, None if self.mask is None else self.mask[at])

    def blocks(self) -> Iterator[tuple[tuple[slice, slice, slice], Tensor]]:
        """The sums for each block of pairs, `[i, H * H, j]` with padding, and where that block lies in `[B, N, N]`.

        A block of tokens has all its sequences, so no sum is rounded twice. The next block reuses the buffers.
        Rows of padding hold anything.
        """
        (count, length, depth, _), hidden = self.m.shape, self.hidden
        depth = round_up(depth, 16 if depth <= 256 else 64)
        spans = even_slices(length, self.block_size // (hidden * max(depth, 16 * hidden)), 16)
        widest = spans[0].stop
        tallest = even_slices(widest, self.block_size // (hidden**2 * widest), 16)[0].stop
        spaces = self.plan.new((2, hidden * widest * depth), self.dtype)
        space = self.plan.new((tallest * hidden**2 * widest,), self.dtype)
        for batch in (slice(index, index + 1) for index in range(count)):
            for own in spans:
                # The diagonal block goes first, and gets both its factors from one pass over the alignment.
                left, right = self.sides(own.stop - own.start, depth, spaces)
                self.project((batch, own), left=left, right=right)
                for other in (own, *(span for span in spans if span != own)):
                    if other != own:
                        right = self.sides(other.stop - other.start, depth, spaces)[1]
                        self.project((batch, other), right=right)
                    for start in range(own.start, own.stop, tallest):
                        stop = min(start + tallest, own.stop, length)
                        rows = left[:, :, start - own.start : stop - own.start]
                        yield (batch, slice(start, stop), other), self._multiply(rows, right, space)

    def _multiply(self, left: Tensor, right: Tensor, space: Tensor) -> Tensor:
        shape = torch.Size((round_up(left.shape[2], 16), self.hidden**2, right.shape[2]))
        outer = space[: shape.numel()].view(shape)
        filled = outer[: left.shape[2]].view(1, -1, self.hidden * right.shape[2])
        multiply(self.plan, _left_matrix(left), _right_matrix(right).mT, filled, self.arithmetic, self.scale)
        return outer


def _left_matrix(left: Tensor) -> Tensor:
    return left.permute(1, 2, 0, 3).flatten(1, 2)


def _right_matrix(right: Tensor) -> Tensor:
    return right.transpose(0, 1).flatten(1, 2)


def _channels_first(outer: Tensor) -> Tensor:
    return outer.transpose(0, 1).unsqueeze(1)


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    product = Product(plan, given, options, Linear(given["out_weight"], given["out_bias"]))
    y, residual = batched(plan, results["y"]), given["residual"]
    plan.write_back(results["y"], y)
    residual = y if residual is results["y"] else None if residual is None else batched(plan, residual)
    for at, outer in product.blocks():
        rows = Rows.of_pairs(plan, options.arithmetic, y[at], sums := _channels_first(outer))
        factors = product.factors.each(itemgetter(at))
        addend = None if residual is None else pairs(residual[at])
        finish(rows, lines(sums), product.linears["out"], factors, addend, pairs(y[at]))


def backward(plan: Plan, given: Tensors, gradients: Tensors, options: Options) -> None:
    """Nothing was kept, so the large product is made again for the gradient of `out`'s weight."""
    product, dy = Product(plan, given, options, Linear(given["out_weight"].T)), batched(plan, given["grad_y"])
    if gradients["residual"] is not None:
        plan.call(Tensor.copy_, gradients["residual"], given["grad_y"])
    count, length, _, width = dy.shape
    grid = torch.empty(1, count, *[round_up(length, 16)] * 2, device="meta")
    rows = Rows.of_pairs(plan, options.arithmetic, dy, grid)

    def upstream_times(factor: Tensor | None) -> Tensor:
        convert(rows, [pairs(dy)], operand := plan.new((rows.length, padded(width)), rows.dtype), factor)
        return operand

    if gradients["out_bias"] is not None:
        sums = Sums(plan, {"out_bias": gradients["out_bias"]})
        sums.add(rows, ["out"], operand := upstream_times(product.factors.of_bias), operand)
        sums.write()
    upstream = upstream_times(product.factors.of_sum).view(*grid.shape[1:], -1)
    if gradients["out_weight"] is not None:
        _out_weight_backward(product, upstream, gradients["out_weight"])
    if any(each is not None for name, each in gradients.items() if name.startswith(("m", "norm", "left", "right"))):
        _sides_backward(product, dy, upstream, gradients)


def _out_weight_backward(product: Product, upstream: Tensor, gradient: Tensor) -> None:
    plan, total = product.plan, product.plan.new(gradient.shape, torch.float32)
    plan.call(Tensor.zero_, total)
    for at, outer in product.blocks():
        rows = upstream[at][0, ..., : len(gradient)]
        by_row = plan.new((len(rows), *gradient.shape), product.dtype)
        multiply(plan, rows.mT, outer[: len(rows)].mT, by_row, product.arithmetic)
        add_shares(plan, [(by_row, share := plan.new(gradient.shape, torch.float32))])
        plan.call(Tensor.add_, total, share)
    plan.call(Tensor.copy_, gradient, total)


def _sides_backward(product: Product, dy: Tensor, upstream: Tensor, gradients: Tensors) -> None:
    """The gradient of all of an alignment's sums is held, and the sequences take turns."""
    plan, arithmetic, hidden, sums = product.plan, product.arithmetic, product.hidden, Sums(product.plan, gradients)
    (count, length, depth, width), tokens = product.m.shape, upstream.shape[1]
    dm = plan.new((count, depth, length, width), product.m.dtype) if gradients["m"] is None else gradients["m"]
    dm = dm.view(count, depth, length, width).transpose(1, 2)
    spans = even_slices(depth, product.block_size // (tokens * max(2 * hidden, product.maps.depth)), 16)
    for index in range(count):
        batch, d_outer = slice(index, index + 1), plan.new((tokens, hidden**2, tokens), product.dtype)
        rows = Rows.of_pairs(plan, arithmetic, dy[batch], d_sums := _channels_first(d_outer))
        through_out = Map(upstream[index].flatten(0, 1), product.linears["out"].weights)
        linear(rows, through_out, lines(d_sums).for_products(), tuning=_OUT_BACKWARD)
        d_outer = d_outer.view(1, tokens * hidden, -1)
        for turn, span in enumerate(spans, index * len(spans)):
            at, size = (batch, slice(None), span), span.stop - span.start
            (left, right), (d_left, d_right) = product.sides(tokens, size), product.sides(tokens, size)
            product.project(at, left=left, right=right)
            multiply(plan, d_outer, _right_matrix(right), _left_matrix(d_left), arithmetic, product.scale)
            multiply(plan, d_outer.mT, _left_matrix(left), _right_matrix(d_right), arithmetic, product.scale)
            m, mask = product.m[at], None if product.mask is None else product.mask[at]
            rows = replace(Rows.of_pairs(plan, arithmetic, m, left), turn=turn, turns=count * len(spans))
            d_maps = plan.new((2 * hidden, 1, tokens, size), product.dtype)
            for side, masked in zip((d_left, d_right), d_maps.chunk(2), strict=True):
                convert(rows, [lines(side)], planes(masked), mask)
            normed = product.maps.normalized(rows, pairs(m))
            product.maps.backward(rows, pairs(m), normed, d_maps, pairs(dm[at]), sums, None)
    sums.write()
