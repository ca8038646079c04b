"""From atoms to their tokens and back, by index."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import load_rows, own_rows
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.blocks.triton.tiles import store_channels
from trinorm.ops.denoiser.triton.ends import by_rows
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div


def pool(plan: Plan, values: Tensor, atom_tokens: Tensor, addend: Tensor, count_eps: float) -> Tensor:
    """`addend`, `[B, N, C]`, plus the mean of `relu(values)`, `[B, S, A, C]`, over each token's atoms in order."""
    (batch, samples, atoms, width), tokens = values.shape, addend.shape[1]
    order, bounds = plan.new((batch, atoms), torch.int32), plan.new((batch, tokens + 1), torch.int32)
    with plan.once():
        plan.call(_sort_by_token, atom_tokens, order, bounds)
    result = plan.new((batch, samples, tokens, width), torch.float32)
    plan.launch(
        pool_kernel,
        (batch * samples * tokens, ceil_div(width, 256)),
        *(values, order, bounds, addend, result),
        samples=samples,
        tokens=tokens,
        atoms=atoms,
        count_eps=count_eps,
        STEP=values.flatten(0, 2).stride(0),  # a lone atom's own stride says nothing
        WIDTH=width,
        ATOMS=8,
        COLUMNS=256,
        num_warps=1,  # so that each thread has all the atoms of its channels
        **overlapping(plan.facts),
    )
    return result


def _sort_by_token(atom_tokens: Tensor, order: Tensor, bounds: Tensor) -> None:
    tokens, atoms = atom_tokens.long().sort(stable=True)
    order.copy_(atoms)
    bounds.copy_(torch.searchsorted(tokens, torch.arange(bounds.shape[1], device=bounds.device).repeat(len(bounds), 1)))


@triton.jit(do_not_specialize=["samples", "tokens", "atoms"])
def pool_kernel(
    Values, Order, Bounds, Addend, Result, samples, tokens, atoms, count_eps,
    STEP: tl.constexpr, WIDTH: tl.constexpr, ATOMS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sample, token = row // tokens, row % tokens
    batch = sample // samples
    Bounds += batch * (tokens + 1) + token
    first, end = tl.load(Bounds), tl.load(Bounds + 1)
    total = tl.zeros([ATOMS, COLUMNS], tl.float32)
    for start in range(first, end, ATOMS):
        place = start + tl.arange(0, ATOMS)
        atom = tl.load(Order + batch * atoms + place, place < end, 0)
        values = load_rows(Values, sample * atoms + atom, place < end, channel, STEP, WIDTH)
        total += tl.where(values <= 0, 0.0, values)
    mean = tl.sum(total, 0) / (tl.maximum(end - first, 1).to(tl.float32) + count_eps)
    addend = tl.load(Addend + (batch * tokens + token) * WIDTH + channel, channel < WIDTH, 0.0)
    tl.store(Result + row * WIDTH + channel, mean + addend, channel < WIDTH)


def spread(plan: Plan, values: Tensor, atom_tokens: Tensor, q: Tensor) -> Tensor:
    """`q`, `[B, S, A, C]`, plus each atom's token's row of `values`, `[B, S, N, C]`."""
    result, (grid, settings) = plan.new(q.shape, torch.float32), by_rows(plan, q)
    sizes = {"samples": q.shape[1], "tokens": values.shape[2], "atoms": q.shape[2]}
    plan.launch(spread_kernel, grid, values, atom_tokens, q, result, **sizes, **settings)
    return result


@triton.jit(do_not_specialize=["count", "samples", "tokens", "atoms"])
def spread_kernel(
    Values, AtomTokens, Q, Result, count, samples, tokens, atoms,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
    row, inside = own_rows(count, BLOCK)
    channel = tl.arange(0, SPAN)
    token = tl.load(AtomTokens + row // atoms // samples * atoms + row % atoms, inside, -1)
    values = load_rows(Values, row // atoms * tokens + token, (token >= 0) & (token < tokens), channel, WIDTH, WIDTH)
    values += load_rows(Q, row, inside, channel, WIDTH, WIDTH)
    store_channels(Result + row[:, None] * WIDTH, 1, inside, channel, values, WIDTH)
