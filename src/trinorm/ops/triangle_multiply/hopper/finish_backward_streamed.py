"""The last stage's backward on Hopper for C = H = 256. A worker holds both maps' gradients in registers."""

from dataclasses import dataclass

import torch

from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import BLOCK, DOUBLE, halves, widen
from trinorm.blocks.hopper.linear import as_operand, hidden_zero, streamed_linear, with_bias
from trinorm.blocks.hopper.loader import open_loader
from trinorm.blocks.hopper.norm import statistics
from trinorm.blocks.hopper.scale import load_scale, scale_form
from trinorm.blocks.hopper.scheduler import locate, run_fed_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging, wait_for_staging
from trinorm.blocks.hopper.tiles import rows_inside
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.hopper.configs import PackedShape, packed_constants, plane_blocks
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, streamed_openings
from trinorm.ops.triangle_multiply.hopper.streamed_backward import (
    BLOCKS,
    GROUPS,
    SIZES,
    WIDTH,
    Sweep,
    input_gradient,
    new_memory,
    normalize_in_place,
    operand_in,
    rotated,
    send_gradients,
    start_norm_backward,
    stream_weights,
    through_gate,
)
from trinorm.ops.triangle_multiply.stages import FinishBackward
from trinorm.runtime.gluon import Blocks, gl, gluon, tma_store_wait
from trinorm.runtime.plan.record import Plan


@dataclass(frozen=True)
class StreamedFinishBackwardShape(PackedShape):
    scale_form: int
    sums_norm: bool


def launch(plan: Plan, stage: FinishBackward) -> None:
    packed, x, t, dy, scale, dt, dz, factor, totals = stage
    sweep, gate = Sweep(plan, packed, x, t, "norm_out", [packed.width] * 4, totals), packed.inputs[4 * packed.hidden :]
    maps = plan.new((4, *gate.shape), gate.dtype)
    plan.call(lambda gate, out, maps: torch.stack([gate, out, gate.T, out.T], out=maps), gate, packed.output, maps)
    matrix = Blocks(maps.flatten(0, 1), (128, 64))
    shape = StreamedFinishBackwardShape(
        **packed_constants(packed), scale_form=scale_form(scale), sums_norm=sweep.sums_norm
    )
    for block, (z, u, d_out, d_gate) in sweep.blocks:
        sweep.launch(
            finish_backward_streamed_hopper_kernel,
            block,
            (*map(pair_blocks, (x, dy, dz)), *map(plane_blocks, (t, dt)), matrix, packed.vectors, scale),
            (z, u, d_out, d_gate),
            **named_strides("factor", scale),
            eps=packed.options.eps,
            factor=factor,
            S=shape,
        )
        sweep.sums.add(block, ["out"], d_out, u)
        sweep.sums.add(block, ["out_gate"], d_gate, z)
    sweep.write_totals()


@gluon.jit
def new_blocks(dtype: gl.constexpr):
    return [gl.zeros([64, 64], dtype, BLOCK) for _ in (0, 1, 2, 3)]


@gluon.jit
def as_bits(blocks, dtype: gl.constexpr):
    return [block.to(dtype, bitcast=True) for block in blocks]


@gluon.jit
def as_operands(blocks):
    return [as_operand(block, block.dtype, DOUBLE) for block in blocks]


@gluon.jit
def finish_backward_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    maps, sizes, tensors, scale_strides, numbers, memory = arguments
    X, DY, DZ, T, DT, Vectors, Scale, Z, U, DOut, DGate, Shares = tensors
    tiles, first, tiles_per_row, padded_rows = sizes
    eps, factor = numbers
    buffers, upstream_buffers, staging_buffers, barriers = memory
    xs = open_loader(X, buffers, barriers.index(3 * WORKER), WORKER, BLOCKS)
    ts = open_loader(T, buffers, barriers.index(3 * WORKER + 1), WORKER, BLOCKS, PLANES)
    dys = open_loader(DY, upstream_buffers, barriers.index(3 * WORKER + 2), WORKER, 1)
    # Each sends an even number of blocks at a time, so they take the same turns.
    dzs, dts = open_staging(DZ, staging_buffers, WORKER, 2), open_staging(DT, staging_buffers, WORKER, 2, PLANES)
    weights, ring, stride = maps[1], maps[2].for_consumer(), gl.num_programs(0) * 2
    NormOut = Vectors + S.norm_out

    following = locate(first + gl.program_id(0) * 2 + WORKER, padded_rows, tiles_per_row)
    xs.request(following, True)
    for tile in range(gl.program_id(0) * 2, tiles, stride):
        place, row = following, (tile + WORKER) * 64
        dys.request(place, True)
        xs.wait()
        # With eps = 0, the padding would become NaN.
        stats = statistics(xs, gl.where(rows_inside(X, place), eps, 1.0))
        normalize_in_place(xs, stats, Vectors + S.norm_in, Z, row)
        xs, z = xs.next(), operand_in(xs, hidden_zero(tile))
        front, back, ring = streamed_openings(z, weights, ring, Vectors + S.gate_bias, 0.5, X.dtype, S)

        wait_for_staging(0)
        ts.request(place, True)
        ts.wait()
        stats = statistics(ts, gl.where(rows_inside(X, place), eps * factor * factor, 1.0))
        normalize_in_place(ts, stats, NormOut, U, row)
        ts = ts.next()
        # Two queues of blocks. In the first, the map's gradients take the openings' places, which saves registers.
        d_outs, d_gates = as_bits(halves(front) + halves(back), X.dtype), new_blocks(X.dtype)
        for group in range(GROUPS):
            total, ring = streamed_linear(operand_in(ts, hidden_zero(group)), weights, ring)
            for half in gl.static_range(2):
                channel = group * 128 + half * 64
                out = with_bias(halves(total)[half], Vectors + S.out_bias + channel, S.has_bias)
                dys.wait()
                upstream, dys = widen(dys.read_block(0)), dys.next()
                if S.scale_form:
                    upstream *= load_scale(Scale, scale_strides, place, X.shape, upstream, channel, S.scale_form)
                d_out, d_gate = through_gate(upstream, out, widen(d_outs[0].to(gl.float16, bitcast=True)), X.dtype)
                send_gradients(dzs, DOut, channel, d_out, DGate, channel, d_gate, row)
                dys.request(place, channel + 64 < WIDTH, 2 * group + half + 1)
                d_outs, d_gates = d_outs[1:] + (d_out,), d_gates[1:] + (d_gate,)

        ts.request(place, True)
        for group in range(GROUPS):
            total, ring = streamed_linear(as_operands(d_gates), weights, ring)
            dzs.send(place, group * 128, halves(total)[0]).send(place, group * 128 + 64, halves(total)[1])
        du = new_blocks(X.dtype)
        for _ in range(GROUPS):
            total, ring = streamed_linear(as_operands(d_outs), weights, ring)
            du = du[2:] + halves(total.to(X.dtype))
        du, means = start_norm_backward(du, ts, stats, NormOut, Shares, dzs, S.sums_norm)
        for index in range(BLOCKS):
            dts = dts.send(place, index * 64, input_gradient(du[0], means, ts, index, stats, NormOut) * factor)
            du = rotated(du)
        ts, following = ts.next(), locate(first + tile + stride + WORKER, padded_rows, tiles_per_row)
        xs.request(following, tile + stride < tiles)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=SIZES)
def finish_backward_streamed_hopper_kernel(
    X, DY, DZ, T, DT, Maps, Vectors, Scale, Z, U, DOut, DGate, Shares,
    tiles, first, tiles_per_row, padded_rows, factor_batch, factor_row, factor_column, eps, factor, S: gl.constexpr,
):  # fmt: skip
    slots, memory = new_memory(X, Maps)
    maps, sizes = (Maps,) + slots, (tiles, first, tiles_per_row, padded_rows)
    # Workers cannot be passed None, so an absent scale gets a stand-in that they never touch.
    tensors = (X, DY, DZ, T, DT, Vectors, Scale if S.scale_form else Vectors, Z, U, DOut, DGate, Shares)
    arguments = (maps, sizes, tensors, (factor_batch, factor_row, factor_column), (eps, factor), memory)
    wait_for_earlier_kernels()
    run_fed_workers(finish_backward_worker, stream_weights, arguments, S)
