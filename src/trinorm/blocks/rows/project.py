"""The products of layers that have few rows, or split their operands. One launch serves all the maps that are ready."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.rows import projection
from trinorm.blocks.rows.norm import convert
from trinorm.blocks.rows.operands import CHANNELS_MULTIPLE, Operand, depth_of, new_operand, pointers, rows_of
from trinorm.blocks.rows.projection import Product
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.views import matrix
from trinorm.runtime.sizes import round_up

_SHALLOWEST_SHARE = 256
_MOST_SOURCES = 4  # of one launch. Each number of them is a kernel to compile


class Joined(NamedTuple):
    """The weights of some maps as one operand, in which each has a multiple of 64 rows."""

    weights: Operand
    maps: int
    width: int  # of each map's result


def joined(rows: Rows, weights: Sequence[Tensor], factors: Sequence[Tensor] = ()) -> Joined:
    """They have one shape. Each call converts them anew, because optimizers change them in place, and a run once.

    Any `factors` multiply the input channels of equal groups of maps in turn.
    """
    plan, (width, depth) = rows.plan, weights[0].shape
    dtype = weights[0].dtype if len({each.dtype for each in weights}) == 1 else torch.float32
    own = replace(rows, count=width, first=0, length=round_up(width, CHANNELS_MULTIPLE), pair_sizes=None)
    group = len(weights) // len(factors) if factors else _MOST_SOURCES
    with plan.once():
        sources = [matrix(plan.dense(each) if each.dtype == dtype else plan.copy(each, dtype)) for each in weights]
        operand = new_operand(own, depth, len(weights))
        for first, factor in itertools.zip_longest(range(0, len(weights), group), factors):
            scale = None if factor is None else plan.dense(factor).expand(1, 1, width, depth)
            convert(own, sources[first : first + group], rows_of(operand, slice(first * own.length, None)), scale)
    return Joined(operand, len(weights), width)


def project(rows: Rows, x: Operand, maps: Joined, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each map's result, `[row, channel]`. The bias is the first map's."""
    results = rows.plan.new((rows.count, maps.maps, round_up(maps.width, CHANNELS_MULTIPLE)), rows.dtype)
    _multiply(Product(rows, x, maps.weights, bias=rows.plan.dense(bias)), results.flatten(1)[None])
    return results[..., : maps.width].unbind(1)


def project_swiglu(rows: Rows, x: Operand, maps: Joined) -> Operand:
    """`silu` of the first map's result, times the others'."""
    result = new_operand(rows, maps.width, in_blocks=True)
    _multiply(Product(rows, x, maps.weights, factors=maps.maps), result)
    return result


def project_into(rows: Rows, x: Operand, one: Joined, result: Tensor, addend: Tensor | None = None) -> None:
    """The result and the addend are dense."""
    _multiply(Product(rows, x, one.weights, addend=addend), result.view(1, -1, one.width))


def project_in_shares(rows: Rows, x: Operand, one: Joined) -> Tensor:
    """`[share, row, channel]`, which add up to the product. It has several, in fp32, where tiles are too few."""
    product = Product(rows, x, one.weights)
    most = min(rows.plan.facts.sm_count // product.tiles(64), depth_of(x) // _SHALLOWEST_SHARE)
    count = next((each for each in (3, 2) if each <= most and depth_of(x) // 64 % each == 0), 1)
    shares = rows.plan.new((count, rows.count, one.width), rows.dtype if count == 1 else torch.float32)
    _multiply(product, shares)
    return shares


def _multiply(product: Product, result: Operand) -> None:
    if product.rows.plan.backend == "hopper" and pointers(result)[0].shape[-1] == product.columns:
        # Older Tritons have no Gluon.
        from trinorm.blocks.hopper.projection import multiply

        multiply(product, result)
    else:
        projection.multiply(product, result)
