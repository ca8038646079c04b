"""The gradients on Hopper that sum over rows: those of the matrices, and of the maps' biases.

A program has 64 hidden units and a share of the tiles. Its sums alone fill a warpgroup's registers, so a slot of its
ring passes through three hands. One warp *loads* a tile of z and of the upstream gradient. One warpgroup, which holds
the units' weights, *remakes* the hidden layer and the maps' gradients, units first. The other *sums* the products.
"""

from dataclasses import dataclass

from torch import Tensor

from trinorm.blocks.hopper.layouts import BLOCK, ROWS, SWIZZLED, indices, new_buffers
from trinorm.blocks.hopper.linear import new_sum, start_product
from trinorm.blocks.hopper.ring import Ring, keep_barriers, new_barriers
from trinorm.blocks.hopper.staging import publish
from trinorm.ops.transition.hopper.hidden import hidden_layer, map_gradients
from trinorm.ops.transition.packing import Packed, map_names, new_shares
from trinorm.ops.transition.reference import Options
from trinorm.runtime.gluon import Blocks, Constants, barrier, gl, gluon, tma_load, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div

SLOTS = gl.constexpr(4)


@dataclass(frozen=True)
class Formula(Constants):
    maps: int
    hidden: int
    width: int
    relu: bool
    has_biases: bool


def weight_gradients(plan: Plan, z: Tensor, upstream: Tensor, packed: Packed, options: Options) -> Tensors:
    """Returns their shares, by the caller's names."""
    (count, hidden, width), biases = packed.maps.shape, packed.map_biases
    grid = (hidden // 64, min(max(plan.facts.sm_count // (hidden // 64), 1), ceil_div(len(z), 256)))
    maps, map_biases, down = new_shares(plan, grid[1], packed.maps, biases, packed.down)
    plan.launch(
        transition_weight_gradients_kernel,
        grid,
        *(Blocks(z, (64, width)), Blocks(upstream, (64, width)), packed.maps, packed.down),
        packed.norm if biases is None else biases,
        *(maps, down, map_biases),
        rows=len(z),
        S=Formula(count, hidden, width, options.activation == "relu", biases is not None),
        num_warps=4,
        maxnreg=168,
    )
    shares = {"down_weight": down}
    for index, name in enumerate(map_names(gated=count == 2)):
        shares |= {f"{name}_weight": maps[:, index], f"{name}_bias": map_biases[:, index]}
    return shares


@gluon.jit
def load_tiles(Z, Upstream, buffers, ring, rows):
    ring = ring.for_producer()
    for row in range(64 * gl.program_id(1), rows, 64 * gl.num_programs(1)):
        ready = ring.claim(2 * Z.block_type.nbytes)
        tma_load(Z, [row, 0], ready, buffers[0].index(ring.slot))
        tma_load(Upstream, [row, 0], ready, buffers[1].index(ring.slot))
        ring = ring.next()


@gluon.jit
def load_units(Matrix, WIDTH: gl.constexpr):
    """This program's rows of a matrix, as the left operand of a product."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, BLOCK, 2)
    unit = 64 * gl.program_id(0) + gl.arange(0, 64, layout=gl.SliceLayout(1, LAYOUT))
    return gl.load(Matrix + unit[:, None] * WIDTH + gl.arange(0, WIDTH, layout=gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def remake(Maps, Down, Biases, BiasShares, buffers, ring, rows, S: gl.constexpr):
    zs, upstreams, factors = buffers
    unit = 64 * gl.program_id(0) + gl.arange(0, 64, layout=ROWS)
    down, weights, biases, d_biases = load_units(Down, S.width), (), (), ()
    for index in gl.static_range(S.maps):
        weights += (load_units(Maps + index * S.hidden * S.width, S.width),)
        biases += (gl.load(Biases + index * S.hidden + unit, S.has_biases, 0.0),)
        d_biases += (gl.zeros([64], gl.float32, ROWS),)

    ring, first = ring.for_consumer(), 64 * gl.program_id(1)
    for row in range(first, rows, 64 * gl.num_programs(1)):
        ring.wait()
        started = (start_product(down, upstreams.index(ring.slot).permute((1, 0))),)
        for index in gl.static_range(S.maps):
            started += (start_product(weights[index], zs.index(ring.slot).permute((1, 0))),)
        # Only now, so that the last tile's sums use the tensor cores during the arithmetic below. It saves 10%.
        ring.release_previous(row > first)
        products, maps = warpgroup_mma_wait(0, deps=started), ()
        barrier()  # the compiler would put it after the arithmetic, and hold every result until then
        for index in gl.static_range(S.maps):
            maps += (products[1 + index] + biases[index][:, None] if S.has_biases else products[1 + index],)

        made = map_gradients(maps, products[0], zs.dtype, S.relu) + (hidden_layer(maps, zs.dtype, S.relu).to(zs.dtype),)
        for index in gl.static_range(S.maps + 1):
            factors[index].index(ring.slot).store(made[index])
        publish()
        if S.has_biases:
            earlier, d_biases = d_biases, ()
            for index in gl.static_range(S.maps):
                d_biases += (earlier[index] + gl.sum(made[index].to(gl.float32), 1),)
        ring = ring.next()
    ring.release_previous()
    for index in gl.static_range(S.maps if S.has_biases else 0):
        gl.store(BiasShares + (gl.program_id(1) * S.maps + index) * S.hidden + unit, d_biases[index])


@gluon.jit
def sum_products(MapShares, DownShares, buffers, ring, rows, S: gl.constexpr):
    zs, upstreams, factors = buffers
    ring, sums = ring.for_consumer(), ()
    for _ in gl.static_range(S.maps + 1):
        sums += (new_sum(64, S.width),)
    for _row in range(64 * gl.program_id(1), rows, 64 * gl.num_programs(1)):
        ring.wait()
        started = ()
        for index in gl.static_range(S.maps + 1):
            other = (zs if index < S.maps else upstreams).index(ring.slot)
            started += (warpgroup_mma(factors[index].index(ring.slot), other, sums[index], is_async=True),)
        sums = warpgroup_mma_wait(0, deps=started)
        ring.release()
        ring = ring.next()

    share, channel = gl.program_id(1), indices(sums[0], 1)[None, :]
    unit = 64 * gl.program_id(0) + indices(sums[0], 0)[:, None]
    for index in gl.static_range(S.maps):
        gl.store(MapShares + ((share * S.maps + index) * S.hidden + unit) * S.width + channel, sums[index])
    gl.store(DownShares + (share * S.width + channel) * S.hidden + unit, sums[S.maps])


@gluon.jit(do_not_specialize=["rows"])
def transition_weight_gradients_kernel(
    Z, Upstream, Maps, Down, Biases, MapShares, DownShares, BiasShares, rows, S: gl.constexpr
):
    factors = ()
    for _ in gl.static_range(S.maps + 1):
        factors += (gl.allocate_shared_memory(Z.dtype, [SLOTS, 64, 64], SWIZZLED),)
    buffers = new_buffers(Z, SLOTS), new_buffers(Upstream, SLOTS), factors
    loaded, remade, summed, zero = new_barriers(SLOTS), new_barriers(SLOTS), new_barriers(SLOTS), gl.to_tensor(0)
    barrier()
    gl.warp_specialize(
        [
            (remake, (Maps, Down, Biases, BiasShares, buffers, Ring(loaded, remade, zero, zero), rows, S)),
            (sum_products, (MapShares, DownShares, buffers, Ring(remade, summed, zero, zero), rows, S)),
            (load_tiles, (Z, Upstream, buffers, Ring(loaded, summed, zero, zero), rows)),
        ],
        [4, 1],
        [240, 24],
    )
    keep_barriers((loaded, remade, summed))
