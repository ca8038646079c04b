"""A norm and the linear maps that read it. Their results and gradients lie channels first, for a large product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.product import multiply
from trinorm.blocks.rows import tilings
from trinorm.blocks.rows.linear import linear
from trinorm.blocks.rows.maps import Map
from trinorm.blocks.rows.norm import Norm, normalize
from trinorm.blocks.rows.norm_backward import norm_backward
from trinorm.blocks.rows.operands import load_vector
from trinorm.blocks.rows.packing import Linear, padded
from trinorm.blocks.rows.rows import PAIRS_MULTIPLE, Rows, find_rows
from trinorm.blocks.rows.sums import Sums
from trinorm.blocks.rows.views import UNSPECIALIZED, View, factor_settings, read, times_factor, write
from trinorm.blocks.triton.linear import add_linear, start_sum, to_operand
from trinorm.blocks.triton.norm import standardize
from trinorm.blocks.triton.pack import Piece, pack
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import next_power_of_two, round_up
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

# Of a normalized row that stays in registers. Wider ones pass through memory, in blocks of this many bytes.
_NARROW_BYTES, _BLOCK_BYTES = 512, 32 << 20


@dataclass(frozen=True)
class Key:
    """Of a kernel that holds whole rows, and makes their maps' results a chunk of channels at a time."""

    arithmetic: str
    width: int  # padded


@dataclass(frozen=True)
class Config:
    rows: int
    chunk: int
    warps: int
    stages: int

    def settings(self, channels: int) -> dict[str, int]:
        chunk = min(self.chunk, max(16, next_power_of_two(channels)))
        return {"BLOCK_ROWS": self.rows, "CHUNK": chunk, "num_warps": self.warps, "num_stages": self.stages}


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if not facts.is_gpu:
        return [Config(PAIRS_MULTIPLE, 64, 4, 1)]
    # Three TF32 products keep both parts of each operand.
    row_bytes = key.width * operand_dtype(key.arithmetic).itemsize * (2 if key.arithmetic == "ieee" else 1)
    if row_bytes <= 128:
        return [Config(64, 64, 4, 3), Config(128, 32, 4, 3), Config(128, 64, 8, 3), Config(64, 32, 4, 3)]
    if row_bytes <= 256:
        return [Config(64, 32, 4, 2), Config(128, 32, 8, 2), Config(64, 32, 4, 1)]
    return [Config(64, 16, 4, 1), Config(32, 16, 4, 1)] if row_bytes <= 512 else [Config(32, 16, 4, 1)]


_NARROW = Tunable("msa.project", Key, candidates)
_WIDE = Tunable("msa.project_wide", tilings.Key, tilings.candidates)


class NormedMaps:
    """`given` has NORM_weight and NORM_bias, and the same for each of the `layers`, whose weights have one shape."""

    def __init__(
        self, plan: Plan, arithmetic: str, given: Tensors, norm: str, layers: Sequence[str], eps: float
    ) -> None:
        self.norm = Norm(plan.dense(given[f"{norm}_weight"]), plan.dense(given[f"{norm}_bias"]), eps)
        self.depth = padded(len(given[f"{norm}_weight"]))
        self.is_narrow = self.depth * operand_dtype(arithmetic).itemsize <= _NARROW_BYTES
        self._name, self._weights = norm, {layer: given[f"{layer}_weight"] for layer in layers}
        self._stacked: Tensor | None = None

    def apply(self, rows: Rows, source: View, results: Sequence[tuple[Linear, View]], factor: Tensor | None) -> None:
        """Each packed map's result, times the factor."""
        if not self.is_narrow:
            for block, (z,) in self.blocks(rows, source):
                for each, result in results:
                    linear(block, Map(z, *each), result, factor=factor, tuning=_WIDE)
            return
        # A tuple of pointers cannot hold None.
        biases = [each.bias for each, _ in results if each.bias is not None]
        if 0 < len(biases) < len(results):
            for one in results:
                self.apply(rows, source, [one], factor)
            return
        config, first = configure(rows.plan, _NARROW, Key(rows.arithmetic, self.depth)), results[0][1]
        rows.plan.launch(
            normed_maps_kernel,
            (rows.length // config.rows,),
            *(source.tensor, *self.norm[:2], tuple(each.weights for each, _ in results), tuple(biases) or None),
            *(factor, tuple(result.tensor for _, result in results)),
            **rows.settings(),
            **factor_settings(factor),
            strides=source.strides,
            result_strides=tuple(result.strides for _, result in results),
            eps=self.norm.eps,
            WIDTH=source.width,
            DEPTH=self.depth,
            OUT=first.width,
            ROUNDS=first.rounds,
            **config.settings(first.width),
        )

    def blocks(self, rows: Rows, source: View, *widths: int) -> Iterator[tuple[Rows, list[Tensor]]]:
        """Blocks of the rows, each with its norm's result as an operand, and then operands of these widths."""
        length = round_up(_BLOCK_BYTES // (self.depth + sum(widths)) // rows.dtype.itemsize + 1, PAIRS_MULTIPLE)
        for block, operands in rows.blocks(length, [self.depth, *widths], reuses=True):
            normalize(block, source, self.norm, operands[0])
            yield block, operands

    def normalized(self, rows: Rows, source: View) -> Tensor:
        normalize(rows, source, self.norm, z := rows.plan.new((rows.length, self.depth), rows.dtype))
        return z

    def backward(
        self, rows: Rows, source: View, z: Tensor, gradients: Tensor, result: View, sums: Sums, addend: View | None
    ) -> None:
        """From planes of whole tiles with the layers' gradients, one after the other. `z` is what `normalized` gave."""
        plan, flat = rows.plan, gradients.flatten(1).T
        dz = plan.new(z.shape, rows.dtype)
        multiply(plan, flat[None], self._stack(rows)[None], dz[None], rows.arithmetic)
        norm_backward(rows, source, self.norm, dz, result, sums.of_norm(rows, self._name, source.width), addend=addend)
        sums.add(rows, list(self._weights), flat, z)

    def _stack(self, rows: Rows) -> Tensor:
        if self._stacked is None:
            weights = self._weights.values()
            self._stacked = rows.plan.new((sum(map(len, weights)), self.depth), rows.dtype)
            pack(rows.plan, list(map(Piece, weights, self._stacked.chunk(len(weights)))), rows.arithmetic)
        return self._stacked


@triton.jit
def normed_rows(Source, strides, NormWeight, NormBias, eps, tile, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    channel = tl.arange(0, DEPTH)
    # With eps = 0, the padding would become NaN.
    x_hat, _ = standardize(read(Source, strides, tile, channel, WIDTH), tl.where(tile[0], eps, 1.0), WIDTH)
    return x_hat * load_vector(NormWeight, channel, WIDTH) + load_vector(NormBias, channel, WIDTH)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def normed_maps_kernel(
    Source, NormWeight, NormBias, Weights, Biases, Factor, Results, extent, rows, columns,
    strides, result_strides, factor_batch, factor_row, factor_column, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, OUT: tl.constexpr, ROUNDS: tl.constexpr, FACTOR_STEP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    tile = find_rows(tl.program_id(0).to(tl.int64) * BLOCK_ROWS, extent, rows, columns, BLOCK_ROWS)
    z = normed_rows(Source, strides, NormWeight, NormBias, eps, tile, WIDTH, DEPTH)
    z, in_factor = to_operand(z, Weights[0].dtype.element_ty, PRECISION), (factor_batch, factor_row, factor_column)
    for index in tl.static_range(len(Results)):
        for start in range(0, OUT, CHUNK):
            unit = start + tl.arange(0, CHUNK)
            total = start_sum(None if Biases is None else Biases[index], unit, BLOCK_ROWS, Biases is not None)
            total = add_linear(total, z, Weights[index], unit, tl.arange(0, DEPTH), DEPTH, PRECISION)
            total = times_factor(total, Factor, in_factor, tile, unit, FACTOR_STEP, OUT)
            write(Results[index], result_strides[index], tile, unit, total, OUT, ROUNDS, PRECISION)
