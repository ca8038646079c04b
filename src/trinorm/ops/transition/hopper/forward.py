"""The forward pass on Hopper. While one worker activates a chunk, the tensor cores run the others' products."""

from trinorm.blocks.hopper.layouts import PLAIN, new_buffers, product_layout, widen
from trinorm.blocks.hopper.linear import new_sum, to_operand
from trinorm.blocks.hopper.loader import request
from trinorm.blocks.hopper.norm import affine, load_norm, standardize
from trinorm.blocks.hopper.ring import keep_barriers, new_barriers
from trinorm.blocks.hopper.scheduler import wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import publish
from trinorm.blocks.hopper.tiles import load_mask
from trinorm.ops.transition.hopper.chunks import (
    add_bias,
    add_product,
    new_chunks,
    rounds,
    rows_before,
    split_maps,
    store_tile,
    stream_chunks,
    streaming_launch,
)
from trinorm.ops.transition.hopper.hidden import hidden_layer
from trinorm.ops.transition.matrices import Matrices
from trinorm.ops.transition.packing import Packed
from trinorm.ops.transition.reference import Options
from trinorm.runtime.gluon import Blocks, barrier, gl, gluon, mbarrier, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan

# By the width and the operands' bytes: the workers and the chunk. Any more, and the registers would not do.
_CONFIGS = {(64, 2): (3, 64), (128, 2): (3, 32), (256, 2): (2, 16), (64, 4): (3, 32), (128, 4): (2, 32)}


def hopper_forward(plan: Plan, rows: Matrices, packed: Packed, options: Options) -> None:
    x, _, y, _ = rows
    key = packed.key(options).width, packed.maps.itemsize
    plan.require(options.arithmetic != "ieee", "it needs bfloat16, float16 or TF32 arithmetic")
    plan.require(key in _CONFIGS, "it needs widths up to 256, or up to 128 for TF32")
    workers, chunk = _CONFIGS[key]
    grid, weights, settings = streaming_launch(plan, rows, packed, options, workers, chunk, 64 * x[0].nbytes)
    plan.launch(transition_hopper_kernel, grid, Blocks(x, (64, x.shape[1])), y, *weights, **settings)


@gluon.jit
def masked(values, mask):
    return values * gl.convert_layout(mask.to(gl.float32), gl.SliceLayout(1, values.type.layout))[:, None]


@gluon.jit
def forward_worker(tensors, sizes, norm, chunks, memory, WORKER: gl.constexpr, S: gl.constexpr):
    X, Y, Mask, MapBiases, DownBias = tensors
    rows, mask_step, y_step, eps = sizes
    dtype: gl.constexpr = chunks.all_maps.dtype
    BITS: gl.constexpr = dtype.primitive_bitwidth
    x_buffer, x_ready = memory[0].index(WORKER), memory[1].index(WORKER)
    chunks, phase = chunks.start(), gl.to_tensor(0)
    first, stride = rounds(S)
    request(X, [first + 64 * WORKER, 0], x_buffer, x_ready, True)
    # The workers share the ring, so all do every round, even if the last one is empty for some.
    for start in range(first, rows, stride):
        row = start + 64 * WORKER
        mask = load_mask(Mask, (mask_step,), (row,), rows_before(rows, row, S.chunk), S.has_mask)
        mbarrier.wait(x_ready, phase)
        z = affine(standardize(x_buffer.load(product_layout(64, S.width)), eps, 1)[0], norm, 1)
        z = to_operand(z, dtype, product_layout(64, S.chunk * S.maps, 4, BITS))

        # The sum starts from the residual, which frees the buffer for the next tile. So the mask goes on each term.
        y = add_bias(new_sum(64, S.out_width, BITS), DownBias, S.has_down_bias)
        if S.has_mask:
            y = masked(y, mask)
        if S.add_input:
            barrier()  # keeps the compiler from holding on to the first reading
            y += widen(x_buffer.load(y.type.layout))
        publish()
        request(X, [row + stride, 0], x_buffer, x_ready, start + stride < rows)

        for unit in range(0, S.hidden, S.chunk):
            maps = split_maps(warpgroup_mma_wait(0, deps=[chunks.start_maps(z)]), MapBiases + unit, S)
            hidden = hidden_layer(maps, dtype, S.relu)
            if S.has_mask:
                hidden = masked(hidden, mask)
            y = add_product(y, hidden, chunks.down())
            chunks = chunks.release()
        store_tile(Y, y_step, row, rows, y)
        phase ^= 1


@gluon.jit(do_not_specialize=["rows"])
def transition_hopper_kernel(
    X, Y, Norm, Mask, MapBiases, DownBias, Maps, Down, rows, x_step, mask_step, y_step, eps, S: gl.constexpr
):
    chunks, memory = new_chunks(Maps, Down, S), (new_buffers(X, S.workers), new_barriers(S.workers))
    wait_for_earlier_kernels()
    norm = load_norm(Norm, S.width, PLAIN)
    barrier()
    tensors, sizes = (X, Y, Mask, MapBiases, DownBias), (rows, mask_step, y_step, eps)
    if S.workers == 2:
        gl.warp_specialize(
            [
                (forward_worker, (tensors, sizes, norm, chunks, memory, 0, S)),
                (forward_worker, (tensors, sizes, norm, chunks, memory, 1, S)),
                (stream_chunks, (Maps, Down, chunks, rows, S)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (forward_worker, (tensors, sizes, norm, chunks, memory, 0, S)),
                (forward_worker, (tensors, sizes, norm, chunks, memory, 1, S)),
                (forward_worker, (tensors, sizes, norm, chunks, memory, 2, S)),
                (stream_chunks, (Maps, Down, chunks, rows, S)),
            ],
            [4, 4, 1],
            [160, 160, 24],
        )
    keep_barriers((chunks.ring, memory))
