"""The steps of the forward and backward passes, around one large product for each head.

The values are planes, `[H * D, S, N]`, so a head's are one matrix, and its averages
are `values[(d, s), j] @ weights[i, j].T`.
Sequences are independent of one another, and blocks of them take turns.
"""

from dataclasses import replace

import torch
from torch import Tensor

from trinorm.blocks.pairs import batched, batched_mask, batched_scale
from trinorm.blocks.product import multiply
from trinorm.blocks.rows.gated_backward import gated_backward
from trinorm.blocks.rows.maps import Map
from trinorm.blocks.rows.norm import convert
from trinorm.blocks.rows.normed_maps import NormedMaps
from trinorm.blocks.rows.operands import CHANNELS_MULTIPLE
from trinorm.blocks.rows.packing import Linear, linears_of, packed
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.sums import Sums
from trinorm.blocks.rows.tilings import Key, backward_candidates
from trinorm.blocks.rows.views import pairs, planes
from trinorm.ops.pair_weighted_average.reference import Options
from trinorm.ops.pair_weighted_average.triton.finish import finish
from trinorm.ops.pair_weighted_average.triton.softmax import softmax
from trinorm.ops.portable import require_kernels
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import even_slices, round_up
from trinorm.tuning.tunable import Tunable

# The most that a block's values may take: by default, and with memory="low". Its averages take as much again.
BLOCK_BYTES = {False: 256 << 20, True: 32 << 20}

_GATE_BACKWARD = Tunable("pair_weighted_average.gate_backward", Key, backward_candidates)


class Averaging:
    """What both passes share. It holds the logits and the weights of one alignment of the batch at a time."""

    def __init__(self, plan: Plan, given: Tensors, options: Options, out: Linear, block_bytes: int) -> None:
        require_kernels(plan, {name: given.get(name) for name in ("m", "z", "grad_y")})
        self.plan, self.options, self.dtype = plan, options, operand_dtype(options.arithmetic)
        self.m, self.z = batched(plan, given["m"]), batched(plan, given["z"])
        self.mask = batched_mask(plan, given["mask"], given["z"].shape)
        self.scale = batched_scale(plan, given["update_scale"], given["m"].shape)
        self.maps = NormedMaps(plan, options.arithmetic, given, "norm", ("gate", "value"), options.eps)
        self.pair_map = NormedMaps(plan, options.arithmetic, given, "pair_norm", ("pair",), options.eps)
        self.linears = packed(plan, options.arithmetic, {**linears_of(given, "value", "gate", "pair"), "out": out})
        self.heads, self.hidden = len(given["pair_weight"]), len(given["value_weight"])
        self.tokens = round_up(self.m.shape[2], 16)
        self.logits = plan.new((self.heads, 1, self.tokens, self.tokens), torch.float32)
        self.weights = plan.new(self.logits.shape, self.dtype)
        self.batches = [slice(index, index + 1) for index in range(len(self.m))]
        sequence_bytes = self.tokens * max(self.hidden, self.maps.depth) * self.dtype.itemsize
        self.spans = even_slices(self.m.shape[1], block_bytes // sequence_bytes, 16)

    def weigh(self, batch: slice) -> None:
        rows = self.pair_rows(batch)
        self.pair_map.apply(rows, pairs(self.z[batch]), [(self.linears["pair"], planes(self.logits))], None)
        softmax(rows, self.logits, _part(self.mask, batch), self.options.mask_penalty, self.weights, None)

    def pair_rows(self, batch: slice) -> Rows:
        return Rows.of_pairs(self.plan, self.options.arithmetic, self.z[batch], self.logits)

    def planes_for(self, span: slice, maps: int = 1, space: Tensor | None = None) -> Tensor:
        shape = torch.Size((maps * self.hidden, 1, span.stop - span.start, self.tokens))
        return self.plan.new(shape, self.dtype) if space is None else space.flatten()[: shape.numel()].view(shape)

    def average(self, at: tuple[slice, slice], values: Tensor, averages: Tensor) -> Rows:
        """Fill both for this block, and return its rows."""
        rows = Rows.of_pairs(self.plan, self.options.arithmetic, self.m[at], values)
        self.maps.apply(rows, pairs(self.m[at]), [(self.linears["value"], planes(values).for_products())], None)
        self.multiply(self.by_head(values), self.weights[:, 0].mT, averages)
        return rows

    def by_head(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.heads, -1, self.tokens)

    def multiply(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        multiply(self.plan, left, right, self.by_head(result), self.options.arithmetic)


def _part(tensor: Tensor | None, at: slice | tuple[slice, slice]) -> Tensor | None:
    return None if tensor is None else tensor[at]


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    out = Linear(given["out_weight"], given["out_bias"])
    require_kernels(plan, results)
    call = Averaging(plan, given, options, out, BLOCK_BYTES[options.low_memory])
    y = call.m if results["y"] is given["m"] else batched(plan, results["y"])
    plan.write_back(results["y"], y)
    spaces = [call.planes_for(call.spans[0]) for _ in range(2)]
    for batch in call.batches:
        call.weigh(batch)
        for span in call.spans:
            at, (values, averages) = (batch, span), (call.planes_for(span, space=space) for space in spaces)
            finish(
                call.average(at, values, averages),
                *(call.maps, pairs(call.m[at]), planes(averages), call.linears["gate"], call.linears["out"]),
                pairs(y[at]),
                factor=_part(call.scale, at),
                add_input=options.add_input,
            )


def backward(plan: Plan, given: Tensors, gradients: Tensors, options: Options) -> None:
    """Nothing was kept, so the weights, values and averages are made again."""
    # It holds three times as many planes as the forward pass.
    call = Averaging(plan, given, options, Linear(given["out_weight"].T), BLOCK_BYTES[options.low_memory] // 2)
    dm, dz = (
        plan.new(like.shape, like.dtype) if gradients[name] is None else gradients[name].view(like.shape)
        for name, like in (("m", call.m), ("z", call.z))
    )
    dy, sums, pair_sums = batched(plan, given["grad_y"]), Sums(plan, gradients), Sums(plan, gradients)
    trains_pairs = any(each is not None for name, each in gradients.items() if name.startswith(("z", "pair")))
    for index, batch in enumerate(call.batches):
        call.weigh(batch)
        d_weights = plan.new(call.logits.shape, torch.float32) if trains_pairs else None
        for turn, span in enumerate(call.spans):
            at, values, averages = (batch, span), call.planes_for(span), call.planes_for(span)
            rows = call.average(at, values, averages)
            rows = replace(rows, turn=index * len(call.spans) + turn, turns=len(call.batches) * len(call.spans))
            d_averages = _block_backward(call, rows, at, averages, dy[at], dm[at], sums)
            if d_weights is not None:
                share = plan.new(d_weights.shape, call.dtype)
                call.multiply(call.by_head(d_averages).mT, call.by_head(values), share)
                plan.call(Tensor.add_ if turn else Tensor.copy_, d_weights, share)
        if d_weights is not None:
            rows, z = replace(call.pair_rows(batch), turn=index, turns=len(call.batches)), pairs(call.z[batch])
            d_logits = plan.new(d_weights.shape, call.dtype)
            softmax(rows, call.logits, _part(call.mask, batch), options.mask_penalty, d_logits, d_weights)
            normed = call.pair_map.normalized(rows, z)
            call.pair_map.backward(rows, z, normed, d_logits, pairs(dz[batch]), pair_sums, None)
    sums.write()
    pair_sums.write()


def _block_backward(
    call: Averaging, rows: Rows, at: tuple[slice, slice], averages: Tensor, dy: Tensor, dm: Tensor, sums: Sums
) -> Tensor:
    """Write the block's `dm` and its shares of the sums. Returns the gradient of the averages."""
    plan, m = call.plan, pairs(call.m[at])
    normed, upstream = call.maps.normalized(rows, m), plan.new((rows.length, call.maps.depth), rows.dtype)
    convert(rows, [pairs(dy)], upstream, _part(call.scale, at))
    hidden = plan.new((rows.length, round_up(call.hidden, CHANNELS_MULTIPLE)), rows.dtype)
    d_averages, d_maps = call.planes_for(at[1]), call.planes_for(at[1], 2)
    d_gate, d_values = d_maps.chunk(2)
    gated_backward(
        rows,
        planes(averages),
        Map(normed, *call.linears["gate"]),
        Map(upstream, call.linears["out"].weights),
        (planes(d_averages), planes(d_gate)),
        result=hidden if sums.wants("out") else None,
        tuning=_GATE_BACKWARD,
    )
    sums.add(rows, ["out"], upstream, hidden)
    call.multiply(call.by_head(d_averages), call.weights[:, 0], d_values)
    call.maps.backward(rows, m, normed, d_maps, pairs(dm), sums, pairs(dy) if call.options.add_input else None)
    return d_averages
