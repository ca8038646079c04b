"""The steps of each stage. Whole, their operands would take four pair tensors, so blocks of slots take turns."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trinorm.blocks.product import weight_gradient
from trinorm.ops.triangle_multiply.packing import SIDES, Packed
from trinorm.ops.triangle_multiply.sums import add_up
from trinorm.ops.triangle_multiply.triton.streamed.gate import Map, gate_backward
from trinorm.ops.triangle_multiply.triton.streamed.linear import linear_backward
from trinorm.ops.triangle_multiply.triton.streamed.norm_backward import norm_backward
from trinorm.ops.triangle_multiply.triton.streamed.normalize import make_operand
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block, pairs, planes
from trinorm.runtime.plans import Plan, Tensors


def finish_backward(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    t: Tensor,
    dy: Tensor,
    scale: Tensor | None,
    dt: Tensor,
    dz: Tensor,
    factor: float,
    totals: Tensors,
) -> None:
    (width, hidden, gates), options = packed.padded, packed.options
    norm_in, norm_out, out_bias, biases = packed.split_vectors()
    gate_weights, gate_bias = packed.inputs[4 * hidden :], None if biases is None else biases[4 * hidden :]
    transposed_out, transposed_gate = plan.copy(packed.output.T), plan.copy(gate_weights.T)
    whole, t_eps = Block.of_all(plan, options.arithmetic, x, t), options.eps * factor**2
    sums = _Sums(whole, totals, [width, hidden, width, gates, *[hidden] * options.gate_before], options.dtype)
    for block, (z, u, d_out, d_gate, *gated) in sums.blocks():
        make_operand(block, pairs(x), z, norm=norm_in, eps=options.eps)
        make_operand(block, planes(t), u, norm=norm_out, eps=t_eps)
        gate = Map(z, gate_weights, gate_bias, d_gate)
        if options.gate_before:
            # `u * sigmoid(gate)` is symmetric in u and its gradient, so the kernel takes each for the other.
            make_operand(block, pairs(dy), d_out, norm=None, scale=scale)
            gate_backward(block, Map(d_out, transposed_out, None, gated[0]), gate, u, None, planes(dt))
        else:
            gate_backward(block, Map(u, packed.output, out_bias, d_out), gate, pairs(dy), scale)
            linear_backward(block, d_out, transposed_out, planes(dt), adds=False)
        linear_backward(block, d_gate, transposed_gate, pairs(dz), adds=False)
        sums.add(block, ["out"], d_out, gated[0] if gated else u)
        sums.add(block, ["out_gate"], d_gate, z)
    shares = norm_backward(
        whole, planes(t), planes(dt), norm_out, t_eps, dt, factor=factor, sums=sums.wants("norm_out")
    )
    sums.write("norm_out", shares)


def project_backward(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    mask: Tensor | None,
    d_side: Tensor,
    side: str,
    dz: Tensor,
    residual: Tensor | None,
    dx: Tensor | None,
    totals: Tensors,
) -> None:
    (width, hidden, _), eps = packed.padded, packed.options.eps
    norm_in, _, _, biases = packed.split_vectors()
    first = SIDES[side][0] * 2 * hidden
    # Its columns are all the values, then all the gates.
    maps = packed.inputs[first : first + 2 * hidden].unflatten(0, (-1, 2, 64))
    transposed = plan.copy(maps.permute(3, 1, 0, 2)).flatten(1)
    whole = Block.of_all(plan, packed.options.arithmetic, x, d_side)
    sums = _Sums(whole, totals, [width, 2 * hidden], packed.options.dtype)
    for block, (z, d_maps) in sums.blocks():
        value, gate = (
            Map(z, packed.inputs[row:], None if biases is None else biases[row:], gradient)
            for row, gradient in zip((first, first + 64), d_maps.chunk(2, 1), strict=True)
        )
        make_operand(block, pairs(x), z, norm=norm_in, eps=eps)
        gate_backward(block, value, gate, planes(d_side), mask)
        sums.add(block, [side, f"{side}_gate"], d_maps, z)
        linear_backward(block, d_maps, transposed, pairs(dz), adds=True)
    shares = None
    if dx is not None:
        addend = None if residual is None else pairs(residual)
        shares = norm_backward(
            whole, pairs(x), pairs(dz), norm_in, eps, dx, residual=addend, sums=sums.wants("norm_in")
        )
    sums.write("norm_in", shares)


class _Sums:
    """Gives each block its operands, and keeps its shares of the weights' gradients."""

    def __init__(self, whole: Block, totals: Tensors, widths: Sequence[int], dtype: torch.dtype) -> None:
        self._plan, self._totals = whole.plan, totals
        self._blocks = whole.split(sum(widths) * dtype.itemsize)
        self._operands = [whole.plan.new((self._blocks[0].length, width), dtype) for width in widths]
        self._shares: dict[tuple[str, ...], Tensor] = {}

    def blocks(self) -> Iterator[tuple[Block, list[Tensor]]]:
        return ((block, [operand[: block.length] for operand in self._operands]) for block in self._blocks)

    def wants(self, layer: str) -> bool:
        return f"{layer}_weight" in self._totals or f"{layer}_bias" in self._totals

    def add(self, block: Block, layers: Sequence[str], gradient: Tensor, inputs: Tensor) -> None:
        """`gradient` holds those of the layers' results, side by side."""
        if (share := self._share(block, layers, "weight", gradient.shape[1], inputs.shape[1])) is not None:
            weight_gradient(self._plan, gradient, inputs, share, block.arithmetic)
        if (share := self._share(block, layers, "bias", gradient.shape[1])) is not None:
            self._plan.call(lambda rows, total: torch.sum(rows, 0, dtype=total.dtype, out=total), gradient, share)

    def write(self, norm: str, norm_shares: Tensor | None) -> None:
        named = {} if norm_shares is None else {f"{norm}_weight": norm_shares[:, 0], f"{norm}_bias": norm_shares[:, 1]}
        for names, shares in self._shares.items():
            named |= zip(names, shares.chunk(len(names), 1), strict=True)
        add_up(self._plan, named, self._totals)

    def _share(self, block: Block, layers: Sequence[str], kind: str, *shape: int) -> Tensor | None:
        names = tuple(f"{layer}_{kind}" for layer in layers)
        if not any(name in self._totals for name in names):
            return None
        if names not in self._shares:
            self._shares[names] = self._plan.new((len(self._blocks), *shape), torch.float32)
        return self._shares[names][block.first // self._blocks[0].length]
