"""The weights, as the kernels read them."""

from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.triton.pack import Piece, pack
from trinorm.ops.triangle_attention.reference import Options
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import next_power_of_two, round_up

# A kernel may read this many rows past the end of any map.
SLACK = 128
MOST_HOPPER_HEADS = 16


class Packed(NamedTuple):
    """Channels are padded with zeros to a power of two."""

    norm: Tensor  # the weight and the bias
    maps: Tensor  # the rows of query, key, value, gate and pair
    map_biases: Tensor | None
    out: Tensor  # transposed, so that it has the shape of a map
    upright_out: Tensor | None  # as it is given, in fp32, which the tensor cores cannot transpose
    out_bias: Tensor | None
    counter: Tensor  # zero, for a queue of tiles
    spans: dict[str, slice]  # each map's rows
    options: Options

    @property
    def hidden(self) -> int:
        return int(self.spans["query"].stop)


def pack_weights(plan: Plan, given: Tensors, options: Options) -> Packed:
    hidden, width = given["query_weight"].shape
    padded, dtype = max(32, next_power_of_two(width)), operand_dtype(options.arithmetic)
    spans = {name: slice(at * hidden, (at + 1) * hidden) for at, name in enumerate(("query", "key", "value", "gate"))}
    if given["pair_weight"] is not None:
        spans["pair"] = slice(4 * hidden, 4 * hidden + options.heads)
    rows = round_up(4 * hidden + options.heads, 32) + SLACK
    matrices, vectors = plan.new((rows + hidden + SLACK, padded), dtype), plan.new((4 * padded + rows,), torch.float32)
    maps, out = matrices.split([rows, hidden + SLACK])
    norm, out_bias, counter, map_biases = vectors.split([2 * padded, padded, padded, rows])
    pieces = [Piece(given["norm_weight"], norm[:padded]), Piece(given["norm_bias"], norm[padded:])]
    pieces += [Piece(given["out_weight"].T, out), Piece(given["out_bias"], out_bias), Piece(None, counter)]
    has_biases = any(given[f"{name}_bias"] is not None for name in spans)
    for name, span in spans.items():
        target = slice(span.start, None) if name == list(spans)[-1] else span
        pieces.append(Piece(given[f"{name}_weight"], maps[target]))
        pieces += [Piece(given[f"{name}_bias"], map_biases[target])] if has_biases else []
    upright = plan.new((padded, round_up(hidden, SLACK)), dtype) if dtype == torch.float32 else None
    pieces += [] if upright is None else [Piece(given["out_weight"], upright)]
    pack(plan, pieces, options.arithmetic)
    biases = map_biases if has_biases else None, None if given["out_bias"] is None else out_bias
    return Packed(norm, maps, biases[0], out, upright, biases[1], counter, spans, options)
