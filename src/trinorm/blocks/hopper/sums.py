"""A team's partial sums of its weights' gradients, which stay in registers until its last tile."""

from trinorm.blocks.hopper.layouts import indices, product_layout
from trinorm.runtime.gluon import gl, gluon


@gluon.jit
def new_vector_sums(LENGTH: gl.constexpr):
    """Two vectors, each for the sum of channel-first products over their tiles' rows."""
    zeros = gl.zeros([LENGTH], gl.float32, gl.SliceLayout(1, product_layout(LENGTH, 64, gl.num_warps())))
    return zeros, zeros


@gluon.jit
def store_sums(Sums, ROW_LENGTH: gl.constexpr, sums):
    """Write matrices and vectors, one after another, to this program's row of `Sums`."""
    Sums += gl.program_id(0) * ROW_LENGTH
    for index in gl.static_range(len(sums)):
        total = sums[index]
        if len(total.shape) == 2:
            gl.store(Sums + indices(total, 0)[:, None] * total.shape[1] + indices(total, 1)[None, :], total)
        else:
            gl.store(Sums + gl.arange(0, total.shape[0], layout=total.type.layout), total)
        Sums += total.numel
