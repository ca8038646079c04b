"""The gradient of q, portable."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.softmax import exponential, to_logits
from trinorm.ops.attention.problem import Key, Problem, Upstream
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
    masked,
    most_rows,
    over_lines,
    plane_of,
    row_number,
    settings,
    store_tile,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [
        Config(64, 64, 4, 3),
        Config(128, 32, 4, 3),
        Config(128, 64, 8, 3),
        Config(64, 32, 4, 2),
        Config(32, 64, 2, 2),
    ]
    if most_rows(key) > 1:
        configs.insert(0, Config(64, 32, 4, 3))
    elif key.arithmetic == "ieee":
        configs = [Config(64, 32, 4, 2), Config(128, 32, 8, 2), Config(32, 32, 2, 2)]
    return fitting(configs, key, facts, query_tiles=0, key_tiles=2, rows=most_rows(key))


TUNABLE = Tunable("attention.queries_backward", Key, candidates)


def queries_backward(plan: Plan, problem: Problem, upstream: Upstream, dq: Tensor) -> None:
    config = configure(plan, TUNABLE, problem.key)
    grid, grouping = over_lines(plan, problem, config, ceil_div(dq.shape[3], config.queries))
    plan.launch(
        queries_backward_kernel,
        grid,
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans),
        *(upstream.gradient, upstream.vectors, dq),
        **settings(plan, problem, config, gradient=upstream.gradient, dq=dq),
        padded_queries=upstream.vectors.shape[4],
        **grouping,
    )


@triton.jit(do_not_specialize=SIZES)
def queries_backward_kernel(
    Q, K, V, Bias, KeyBias, Spans, Gradient, Vectors, DQ,
    rows, heads, queries, keys, padded_queries, padded_keys, scale,
    q_strides, k_strides, v_strides, gradient_strides, dq_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, BLOCK_QUERIES)
    lines, first = locate_lines(tl.program_id(0) // tiles, rows, heads, ROWS), tl.program_id(0) % tiles * BLOCK_QUERIES
    plain, end = common_span(Spans, lines, rows)
    bias_plane = plane_of(Bias, bias_strides, lines[0], queries, bias_width, BIAS_ALIGNMENT)
    held, swept, sums = (), (), ()
    for row in tl.static_range(ROWS):
        line = lines[row]
        q = load_tile(channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT), first, queries, D)
        gradient_tiles = channels_of(Gradient, gradient_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        vectors = load_vectors(Vectors, line_number(line, rows, heads), padded_queries, first, BLOCK_QUERIES)
        held = held + ((q, load_tile(gradient_tiles, first, queries, D), vectors[0], vectors[1]),)
        key_tiles = channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
        value_tiles = channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
        swept = swept + ((key_tiles, value_tiles, KeyBias + row_number(line, rows) * padded_keys),)
        sums = sums + (tl.zeros([BLOCK_QUERIES, PADDED_D], tl.float32),)

    for start in range(0, at_least_one(end), BLOCK_KEYS):
        bias, added = load_bias(bias_plane, first, start, BLOCK_QUERIES, BLOCK_KEYS), ()
        for row in tl.static_range(ROWS):
            dq = add_keys(sums[row], held[row], swept[row], bias, start, plain, keys, scale, D, PRECISION)
            added = added + (dq,)
        sums = added

    for row in tl.static_range(ROWS):
        dq_tiles = channels_of(DQ, dq_strides, lines[row], BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        store_tile(dq_tiles, first, queries, sums[row] * scale, D)


@triton.jit
def add_keys(dq, held, swept, bias, start, plain, keys, scale, D: tl.constexpr, PRECISION: tl.constexpr):
    q, gradient, logarithm, expected = held
    key_tiles, value_tiles, KeyBias = swept
    k, v = load_tile(key_tiles, start, keys, D), load_tile(value_tiles, start, keys, D)
    products = tl.dot(q, k.T, input_precision=PRECISION)
    excess = tl.dot(gradient, v.T, input_precision=PRECISION) - expected[:, None]
    logits = masked(to_logits(products, bias, scale), KeyBias, start, plain)
    d_logits = exponential(logits - logarithm[:, None]) * excess
    return tl.dot(to_operand(d_logits, k.dtype, PRECISION), k, dq, input_precision=PRECISION)
