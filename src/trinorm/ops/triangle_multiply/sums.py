"""How the backward kernels lay out their partial sums for the weights' gradients."""

import math
from collections.abc import Mapping

from torch import Tensor

from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.weights import weight_shapes
from trinorm.runtime.plan.record import Plan, Tensors

# Each part's padded shape, by its weight's name, in order.
Parts = Mapping[str, tuple[int, ...]]


def parts_of(packed: Packed, layer: str, norm: str | None = None) -> Parts:
    """A map's and its gate's matrices, the weight and bias of any norm, and their biases if any map has one."""
    maps, shapes = (layer, f"{layer}_gate"), weight_shapes(*packed.padded[:2], packed.options.gate_before)
    names = [f"{name}_weight" for name in maps] + ([f"{norm}_weight", f"{norm}_bias"] if norm else [])
    return {name: shapes[name] for name in names + [f"{name}_bias" for name in maps if packed.has_bias]}


def length_of(parts: Parts) -> int:
    return sum(map(math.prod, parts.values()))


def split(shares: Tensor, parts: Parts) -> dict[str, Tensor]:
    columns = shares.split([math.prod(shape) for shape in parts.values()], 1)
    return {name: each.unflatten(1, shape) for (name, shape), each in zip(parts.items(), columns, strict=True)}


def add_up(plan: Plan, shares: Mapping[str, Tensor], totals: Tensors) -> None:
    add_shares(plan, [(each, totals.get(name)) for name, each in shares.items()])
