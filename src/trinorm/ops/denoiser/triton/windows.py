"""Attention within windows of atoms. Keys and values stay one row an atom, and each window looks its own up."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.halves import add_keys_in_parts, count_parts, parts_of, product_of_parts, scale_of
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.blocks.triton.softmax import add_keys, new_softmax, to_logits
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

_QUERIES = 32  # of one program


@dataclass(frozen=True)
class Key:
    arithmetic: str
    head_size: int  # padded


@dataclass(frozen=True)
class Config:
    keys: int
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if key.head_size > 32:
        return [Config(32, 4, 1)]
    first = {"ieee": Config(32, 2, 1), "tf32": Config(128, 2, 1)}.get(key.arithmetic, Config(32, 2, 3))
    return [first, Config(64, 2, 1), Config(32, 1, 1)]


TUNABLE = Tunable("denoiser.windows", Key, candidates)


def attend_in_windows(
    plan: Plan,
    sizes: Sequence[int],
    keys: Tensor,
    mask: Tensor,
    bias: Tensor,
    heads: int,
    arithmetic: str,
    *rows: Tensor,
) -> None:
    """`rows` are q, k, v, the gates and the result, `[row, channel]`. `sizes` are the batch, samples and atoms."""
    (q, k, v, gates, out), (batch, samples, atoms), (windows, count) = rows, sizes, keys.shape[1:]
    queries, head_size = bias.shape[-2], q.shape[1] // heads
    padded = max(16, next_power_of_two(head_size))
    config = configure(plan, TUNABLE, Key(arithmetic, padded))
    plan.launch(
        windows_kernel,
        (batch * windows * samples * heads, ceil_div(queries, _QUERIES)),
        *(q, k, v, gates, bias, keys, mask, out),
        samples=samples,
        atoms=atoms,
        windows=windows,
        scale=head_size**-0.5,
        QUERY_STEP=q.stride(0),
        KEY_STEP=k.stride(0),
        BIAS_STEP=bias.stride(-2),
        HEADS=heads,
        D=head_size,
        PADDED_D=padded,
        QUERIES=queries,
        KEYS=count,
        KEY_SPAN=next_power_of_two(count),
        PARTS=count_parts(arithmetic, plan.facts) if q.itemsize == 4 else 0,
        BLOCK_QUERIES=_QUERIES,
        BLOCK_KEYS=config.keys,
        num_warps=config.warps,
        num_stages=config.stages,
        **overlapping(plan.facts),
    )


@triton.jit(do_not_specialize=["samples", "atoms", "windows"])
def windows_kernel(
    Q, K, V, Gates, Bias, Keys, Mask, Out, samples, atoms, windows, scale,
    QUERY_STEP: tl.constexpr, KEY_STEP: tl.constexpr, BIAS_STEP: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr,
    PADDED_D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, KEY_SPAN: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a window's rows and its bias, through L2.
    head, sample = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % samples
    window = tl.program_id(0) // HEADS // samples
    first = (window // windows * samples + sample).to(tl.int64) * atoms
    query, channel = tl.program_id(1) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES), tl.arange(0, PADDED_D)[None, :]
    atom, column = window % windows * QUERIES + query, head * D + channel
    exists = ((query < QUERIES) & (atom < atoms))[:, None] & (channel < D)
    Keys += window.to(tl.int64) * KEYS
    Mask += window.to(tl.int64) * KEYS
    Bias += ((window.to(tl.int64) * HEADS + head) * QUERIES + query[:, None]) * BIAS_STEP
    every = tl.arange(0, KEY_SPAN)
    keeps_none = tl.max((tl.load(Mask + every, every < KEYS, 0) != 0).to(tl.int32)) == 0

    K += first * KEY_STEP
    V += first * KEY_STEP
    follow(OVERLAPS)
    own = (first + atom)[:, None] * QUERY_STEP + column
    q, gates = tl.load(Q + own, exists, 0.0), tl.load(Gates + own, exists, 0.0)
    softmax = new_softmax(q)
    if PARTS:
        factor, unit = scale_of(q, 1)
        q, scale = parts_of(q * factor[:, None], PARTS), scale * unit[:, None]
    for start in range(0, KEYS, BLOCK_KEYS):
        key = start + tl.arange(0, BLOCK_KEYS)
        other = tl.load(Keys + key, key < KEYS, -1)[:, None]
        is_kept = ((tl.load(Mask + key, key < KEYS, 0) != 0) | keeps_none) & (key < KEYS)
        at = other.to(tl.int64) * KEY_STEP + column
        counts = is_kept[:, None] & (other >= 0) & (other < atoms) & (channel < D)
        k, v = tl.load(K + at, counts, 0.0), tl.load(V + at, counts, 0.0)
        bias = tl.load(Bias + key[None, :], (query < QUERIES)[:, None] & (key < BIAS_STEP)[None, :], 0.0)
        bias = tl.where(is_kept[None, :], bias.to(tl.float32), -float("inf"))
        if PARTS:
            k_factor, k_unit = scale_of(k, None)
            v_factor, v_unit = scale_of(v, None)
            logits = to_logits(product_of_parts(q, parts_of((k * k_factor).T, PARTS)), bias, scale * k_unit)
            softmax = add_keys_in_parts(softmax, logits, parts_of(v * v_factor, PARTS), v_unit)
        else:
            softmax = add_keys(softmax, to_logits(tl.dot(q, k.T), bias, scale), v, "ieee")
    out = softmax[0] / softmax[1][:, None] * tl.sigmoid(gates.to(tl.float32))
    tl.store(Out + (first + atom)[:, None] * (HEADS * D) + column, out, exists)
