"""Gated attention for a few samples, in 16 bits or in fp16 parts. It does what the portable kernels do.

A program is one warpgroup with 64 queries, and loads its own steps. Several share a multiprocessor, so that some
multiply while others take their exponentials, and a short call still spreads over the card.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trinorm.blocks.hopper.activations import exact_sigmoid
from trinorm.blocks.hopper.launching import THREE_WARPGROUPS, TWO_WARPGROUPS
from trinorm.blocks.hopper.layouts import BLOCK, CHANNELS, ROWS, as_matrix, indices, new_buffers, product_layout, widen
from trinorm.blocks.hopper.linear import as_operand, new_sum
from trinorm.blocks.hopper.projection import start_product_of_parts
from trinorm.blocks.hopper.ring import keep_barriers, new_barriers
from trinorm.blocks.hopper.scheduler import release_next_kernel, wait_for_earlier_kernels
from trinorm.blocks.triton.halves import parts_of, scale_of
from trinorm.blocks.triton.softmax import COARSE, LOG2E, LOWEST
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.triton.halves import in_halves
from trinorm.ops.attention.triton.tiles import layout_settings, locate_line, row_number, stride_of
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import (
    Blocks,
    Constants,
    barrier,
    gl,
    gluon,
    mbarrier,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Key:
    slot_bytes: int
    programs: int  # for each multiprocessor, up to four


@dataclass(frozen=True)
class Config:
    slots: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    """First with so many that no further program fits. Or else they crowd where the kernel ahead left room."""
    spreading = facts.shared_memory // (key.programs + 1) // key.slot_bytes + 1
    return [Config(slots) for slots in dict.fromkeys([min(max(spreading, 2), 8), 2])]


TUNABLE = Tunable("single_layer.attend_hopper", Key, candidates)


@dataclass(frozen=True)
class Shape(Constants):
    head_size: int
    parts: int
    is_scaled: bool
    slots: int


def attend(plan: Plan, problem: Problem, out: Tensor, gate: Tensor) -> None:
    """Heads have up to 64 channels, in steps of 8. The gate has q's strides, and the bias aligned rows."""
    (_, rows, heads, queries, head_size), is_scaled = out.shape, out.dtype == torch.float32
    programs, parts = out.shape[:3].numel() * ceil_div(queries, 64), 2 if problem.arithmetic == "ieee" else 1
    slot_bytes = 64 * (4 * parts * problem.padded_head_size + 64 * problem.bias.itemsize)
    config = configure(plan, TUNABLE, Key(slot_bytes, min(ceil_div(programs, plan.facts.sm_count), 4)))
    fitting = plan.facts.shared_memory // (config.slots * slot_bytes)
    k, v, units = problem.k, problem.v, None
    if is_scaled:
        halves, units = in_halves(plan, problem)
        k, v = halves.flatten(3, 4)
    plan.launch(
        tokens_hopper_kernel,
        (programs,),
        *(Blocks(each, (1, 1, 1, 64, problem.padded_head_size)) for each in (k, v)),
        Blocks(problem.bias, (1, 1, 64, 64)),
        *(problem.q, problem.v, units, problem.keys.bias, problem.keys.spans, gate, out),
        rows=rows,
        heads=heads,
        queries=queries,
        keys=problem.k.shape[3],
        padded_keys=problem.keys.bias.shape[2],
        scale=problem.scale,
        **layout_settings(q=problem.q, v=problem.v, out=out),
        S=Shape(head_size, parts, is_scaled, config.slots),
        num_warps=4,
        maxnreg=TWO_WARPGROUPS if parts == 2 or fitting < 3 else THREE_WARPGROUPS if fitting == 3 else 128,
        launch_pdl=True,
    )


@gluon.jit
def start_of(Tensor, strides, line, position, ALIGNMENT: gl.constexpr):
    for axis in gl.static_range(3):
        Tensor += line[axis] * stride_of(strides, axis, ALIGNMENT)
    return Tensor + position * stride_of(strides, 3, ALIGNMENT)


@gluon.jit
def load_bias(sources, step, slot, wanted, S: gl.constexpr):
    """The first of a step's loads."""
    K, _, Bias, _, _, biases, barriers, line, first = sources
    ready = barriers.index(slot)
    mbarrier.expect(ready, Bias.block_type.nbytes + 2 * S.parts * K.block_type.nbytes, wanted)
    tma_load(Bias, [line[0], line[2], first, 64 * step], ready, biases.index(slot), wanted)


@gluon.jit
def load_keys(sources, step, slot, wanted, S: gl.constexpr):
    K, V, _, ks, vs, _, barriers, line, _ = sources
    for part in gl.static_range(S.parts):
        position, place = [line[0], line[1], line[2] * S.parts + part, 64 * step, 0], slot * S.parts + part
        tma_load(K, position, barriers.index(slot), ks.index(place), wanted)
        tma_load(V, position, barriers.index(slot), vs.index(place), wanted)


@gluon.jit
def add_keys(softmax, given, step, MASKED: gl.constexpr, S: gl.constexpr):
    out, totals, top = softmax
    sources, q, scale, Units, KeyBias, steps = given
    _, _, _, ks, vs, biases, barriers, _, _ = sources
    slot, k, v = (step.to(gl.uint32) % S.slots).to(gl.int32), (), ()
    for part in gl.static_range(S.parts):
        k = k + (as_matrix(ks.index(slot * S.parts + part), True),)
        v = v + (as_matrix(vs.index(slot * S.parts + part)),)
    if S.is_scaled:
        scale, unit = scale * gl.load(Units + 2 * step), gl.load(Units + 2 * step + 1)
    mbarrier.wait(barriers.index(slot), (step.to(gl.uint32) // S.slots % 2).to(gl.int32))
    products = start_product_of_parts(q, k)
    bias = widen(as_matrix(biases.index(slot)).load(BLOCK))
    products = warpgroup_mma_wait(0, deps=[products])
    logits = gl.fma(products, gl.broadcast(scale[:, None], bias)[0], bias)
    if MASKED:
        logits += gl.load(KeyBias + 64 * step + gl.arange(0, 64, CHANNELS))[None, :]

    higher = gl.maximum(top, gl.max(logits, 1))
    shrink = gl.exp2((top - higher) * LOG2E)
    if S.is_scaled:
        weights = gl.exp2((logits - higher[:, None]) * LOG2E + 15.0)
    else:
        factor = gl.where(gl.abs(higher) < COARSE, LOG2E, 1.0)[:, None]
        offset = gl.broadcast(higher[:, None] * factor * -1.0, logits)[0]
        weights = gl.exp2(gl.fma(logits, gl.broadcast(factor, logits)[0], offset))
    totals = totals * shrink + gl.sum(weights, 1)
    out *= gl.convert_layout(shrink, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]
    weights = operands_of(weights, ks.dtype, out.shape[1], S)
    if S.is_scaled:
        out += warpgroup_mma_wait(0, deps=(start_product_of_parts(weights, v),) + weights)[0] * unit
    else:
        out = warpgroup_mma_wait(0, deps=(warpgroup_mma(weights[0], v[0], out, is_async=True),) + weights)[0]
    barrier()
    load_bias(sources, step + S.slots, slot, step + S.slots < steps, S)
    load_keys(sources, step + S.slots, slot, step + S.slots < steps, S)
    return out, totals, higher


@gluon.jit
def operands_of(values, dtype: gl.constexpr, COLUMNS: gl.constexpr, S: gl.constexpr):
    parts, operands = parts_of(values, S.parts) if S.is_scaled else (values,), ()
    for part in gl.static_range(S.parts):
        operands = operands + (as_operand(parts[part], dtype, product_layout(64, COLUMNS)),)
    return operands


@gluon.jit(do_not_specialize=["rows", "heads", "queries", "keys"])
def tokens_hopper_kernel(
    K, V, Bias, Q, Values, Units, KeyBias, Spans, Gate, Out, rows, heads, queries, keys, padded_keys, scale,
    q_strides, v_strides, out_strides, ALIGNMENT: gl.constexpr, S: gl.constexpr,
):  # fmt: skip
    index, first = gl.program_id(0) // gl.cdiv(queries, 64), gl.program_id(0) % gl.cdiv(queries, 64) * 64
    line = locate_line(index, rows, heads)
    ks, vs = new_buffers(K, S.slots * S.parts), new_buffers(V, S.slots * S.parts)
    place = (line[0].to(gl.int32), line[1].to(gl.int32), line[2].to(gl.int32))
    sources = (K, V, Bias, ks, vs, new_buffers(Bias, S.slots), new_barriers(S.slots), place, first)
    steps = gl.cdiv(keys, 64)
    # The kernel ahead is a projection, or follows one, so the bias is there already.
    for step in gl.static_range(S.slots):
        load_bias(sources, step, step, step < steps, S)
    wait_for_earlier_kernels()
    release_next_kernel()
    for step in gl.static_range(S.slots):
        load_keys(sources, step, step, step < steps, S)

    out = new_sum(64, K.block_type.shape[4])
    query, channel = first + indices(out, 0)[:, None], indices(out, 1)[None, :]
    inside = (query < queries) & (channel < S.head_size)
    q = gl.load(start_of(Q, q_strides, line, query, ALIGNMENT) + channel, inside, 0.0)
    scale = gl.full([64], scale, gl.float32, ROWS)
    if S.is_scaled:
        factor, unit = scale_of(q, 1)
        q, scale = q * factor[:, None], scale * gl.convert_layout(unit, ROWS, assert_trivial=True)
        Units += 2 * index.to(gl.int64) * steps
    KeyBias += row_number(line, rows) * padded_keys
    Spans += 4 * row_number(line, rows)
    plain = gl.where(gl.load(Spans) == 0, gl.load(Spans + 1) // 64, 0)
    given = (sources, operands_of(q, K.dtype, 64, S), scale, Units if S.is_scaled else Q, KeyBias, steps)
    softmax = (out, gl.zeros([64], gl.float32, ROWS), gl.full([64], LOWEST, gl.float32, ROWS))
    for step in range(plain):
        softmax = add_keys(softmax, given, step, False, S)
    for step in range(plain, steps):
        softmax = add_keys(softmax, given, step, True, S)

    gates = gl.load(start_of(Gate, q_strides, line, query, ALIGNMENT) + channel, inside, 0.0)
    total = gl.convert_layout(softmax[1], gl.SliceLayout(1, out.type.layout), assert_trivial=True)
    out = softmax[0] * (1 / total)[:, None]
    if gl.max((total == 0).to(gl.int32), 0) > 0:
        # As in `attention.triton.mean`.
        mean, kept = gl.zeros_like(channel).to(gl.float32), gl.load(Spans + 3)
        for key in range(keys):
            counts = (channel < S.head_size) & ((gl.load(KeyBias + key) == 0) | (kept == 0))
            mean += gl.load(start_of(Values, v_strides, line, key, ALIGNMENT) + channel, counts, 0.0)
        out = gl.where((total == 0)[:, None], mean / gl.where(kept == 0, keys, kept), out)
    out *= exact_sigmoid(gates.to(gl.float32))
    gl.store(start_of(Out, out_strides, line, query, ALIGNMENT) + channel, out, inside)
    keep_barriers(sources)
