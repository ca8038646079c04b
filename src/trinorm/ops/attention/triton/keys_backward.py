"""The gradients of k and v, portable. Its tiles of logits are `[key, query]`."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.softmax import exponential, to_logits
from trinorm.ops.attention.problem import Key, Problem, Upstream
from trinorm.ops.attention.triton.mean import is_in_mean
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    at_least_one,
    channels_of,
    common_span,
    fitting,
    line_number,
    load_bias,
    load_tile,
    load_vectors,
    locate_lines,
    most_rows,
    over_lines,
    plane_of,
    row_number,
    settings,
    span_of,
    store_tile,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 64, 4, 3), Config(32, 128, 4, 3), Config(64, 128, 8, 3), Config(32, 64, 4, 2)]
    if most_rows(key) > 1:
        configs.insert(0, Config(32, 64, 4, 3))
    elif key.arithmetic == "ieee":
        configs = [Config(32, 128, 8, 2), Config(32, 64, 4, 2)]
        if facts.has_tensor_memory and key.head_size > 32:
            configs.pop(0)  # it would need 640 columns of that memory, of 512
    return fitting(configs, key, facts, query_tiles=2, key_tiles=0, rows=most_rows(key))


TUNABLE = Tunable("attention.keys_backward", Key, candidates)


def keys_backward(plan: Plan, problem: Problem, upstream: Upstream, dk: Tensor, dv: Tensor) -> None:
    """The problem's bias is `[batch, head, key, query]` here."""
    config = configure(plan, TUNABLE, problem.key)
    grid, grouping = over_lines(plan, problem, config, ceil_div(dk.shape[3], config.keys))
    plan.launch(
        keys_backward_kernel,
        grid,
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans, *upstream, dk, dv),
        **settings(plan, problem, config, gradient=upstream.gradient, dk=dk, dv=dv),
        padded_queries=upstream.vectors.shape[4],
        IS_BINARY=problem.keys.is_binary,
        **grouping,
    )


@triton.jit(do_not_specialize=SIZES)
def keys_backward_kernel(
    Q, K, V, Bias, KeyBias, Spans, Gradient, Vectors, Spread, DK, DV,
    rows, heads, queries, keys, padded_queries, padded_keys, scale,
    q_strides, k_strides, v_strides, gradient_strides, dk_strides, dv_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    ROWS: tl.constexpr, IS_BINARY: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(keys, BLOCK_KEYS)
    lines, first = locate_lines(tl.program_id(0) // tiles, rows, heads, ROWS), tl.program_id(0) % tiles * BLOCK_KEYS
    bias_plane = plane_of(Bias, bias_strides, lines[0], keys, bias_width, BIAS_ALIGNMENT)
    held, swept, sums = (), (), ()
    for row in tl.static_range(ROWS):
        line = lines[row]
        k = load_tile(channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, D)
        v = load_tile(channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, D)
        key_bias = tl.load(KeyBias + row_number(line, rows) * padded_keys + first + tl.arange(0, BLOCK_KEYS))
        held = held + ((k, v, key_bias[:, None]),)
        query_tiles = channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        gradient_tiles = channels_of(Gradient, gradient_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        swept = swept + ((query_tiles, gradient_tiles, Vectors, line_number(line, rows, heads), padded_queries),)
        sums = sums + ((tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)),)

    end = common_span(Spans, lines, rows)[1]
    for start in range(0, at_least_one(tl.where(first < end, queries, 0)), BLOCK_QUERIES):
        bias, added = load_bias(bias_plane, first, start, BLOCK_KEYS, BLOCK_QUERIES), ()
        for row in tl.static_range(ROWS):
            both = add_queries(sums[row], held[row], swept[row], bias, start, queries, scale, D, PRECISION, IS_BINARY)
            added = added + (both,)
        sums = added

    for row in tl.static_range(ROWS):
        line, is_kept = lines[row], held[row][2] != -float("inf")
        spread = tl.load(Spread + line_number(line, rows, heads) * PADDED_D + tl.arange(0, PADDED_D))[None, :]
        spread = tl.where(is_in_mean(held[row][2], span_of(Spans, line, rows)[3]), spread, 0.0)
        dk, dv = tl.where(is_kept, sums[row][0] * scale, 0.0), tl.where(is_kept, sums[row][1], 0.0) + spread
        store_tile(channels_of(DK, dk_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, dk, D)
        store_tile(channels_of(DV, dv_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, dv, D)


@triton.jit
def add_queries(
    sums, held, swept, bias, start, queries, scale, D: tl.constexpr, PRECISION: tl.constexpr, IS_BINARY: tl.constexpr
):
    """A binary mask costs nothing here. It picks the results to keep."""
    dk, dv = sums
    k, v, key_bias = held
    query_tiles, gradient_tiles, Vectors, number, padded_queries = swept
    q, gradient = load_tile(query_tiles, start, queries, D), load_tile(gradient_tiles, start, queries, D)
    logarithm, expected = load_vectors(Vectors, number, padded_queries, start, q.shape[0])
    logits = to_logits(tl.dot(k, q.T, input_precision=PRECISION), bias, scale)
    excess = tl.dot(v, gradient.T, input_precision=PRECISION) - expected[None, :]
    if not IS_BINARY:
        logits += key_bias
    weights = exponential(logits - logarithm[None, :])
    dv = tl.dot(to_operand(weights, k.dtype, PRECISION), gradient, dv, input_precision=PRECISION)
    return tl.dot(to_operand(weights * excess, k.dtype, PRECISION), q, dk, input_precision=PRECISION), dv
