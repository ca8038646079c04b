"""Where the noise level and the coordinates enter, and the update leaves. All of it is plain fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import load_rows, load_vector, own_rows
from trinorm.blocks.triton.norm import standardize
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.blocks.triton.tiles import store_channels
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div, next_power_of_two

_TILE = 2048  # values


def by_rows(plan: Plan, rows: Tensor) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the settings of a kernel that holds whole rows of this tensor."""
    span, count = next_power_of_two(rows.shape[-1]), rows.shape[:-1].numel()
    plan.require(span <= _TILE, f"its kernels take atoms of up to {_TILE} channels")
    settings = {"count": count, "WIDTH": rows.shape[-1], "SPAN": span, "BLOCK": _TILE // span}
    return (ceil_div(count, settings["BLOCK"]),), settings | overlapping(plan.facts)


def add_noise_level(plan: Plan, given: Tensors, eps: float) -> Tensor:
    """`single + noise(LayerNorm(cos(2π fourier(level))))`."""
    names = ("fourier_weight", "fourier_bias", "noise_norm_weight", "noise_norm_bias", "noise_weight", "single")
    with plan.once():
        fixed = [plan.dense(given[name]) for name in names]
    (batch, tokens, width), fourier = given["single"].shape, len(given["fourier_weight"])
    result = plan.new((batch, tokens, width), torch.float32)
    plan.launch(
        noise_level_kernel,
        (batch * ceil_div(tokens, 128), ceil_div(width, 16)),
        *(plan.dense(given["level"]), *fixed, result),
        tokens=tokens,
        eps=eps,
        FOURIER=fourier,
        SPAN=next_power_of_two(fourier),
        WIDTH=width,
        ROWS=128,
        COLUMNS=16,
    )
    return result


@triton.jit
def cosine(turns):
    """By the sine's series, within a quarter turn of zero. `tl.cos` keeps a table for large angles in local memory."""
    angle = 6.283185307179586 * (0.25 - tl.abs(turns - tl.floor(turns + 0.5)))
    series = tl.full(turns.shape, 1.0, tl.float32)
    for power in tl.static_range(13, 1, -2):
        series = 1 - angle * angle * (1 / (power * (power - 1))) * series
    return angle * series


@triton.jit(do_not_specialize=["tokens"])
def noise_level_kernel(
    Level, Frequencies, Phases, NormWeight, NormBias, Weight, Single, Result, tokens, eps,
    FOURIER: tl.constexpr, SPAN: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tiles, wave = tl.cdiv(tokens, ROWS), tl.arange(0, SPAN)
    batch, token = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    channel, level = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.load(Level + batch).to(tl.float32)
    turns = level * load_vector(Frequencies, wave, FOURIER) + load_vector(Phases, wave, FOURIER)
    waves = tl.where((wave < FOURIER)[None, :], cosine(turns), 0.0)
    waves = standardize(waves, eps, FOURIER)[0] * load_vector(NormWeight, wave, FOURIER)
    waves += load_vector(NormBias, wave, FOURIER)
    noise = tl.sum(waves * load_rows(Weight, channel, channel < WIDTH, wave, FOURIER, FOURIER), 1)
    row = batch * tokens + token
    single = load_rows(Single, row, token < tokens, channel, WIDTH, WIDTH)
    store_channels(Result + row[:, None] * WIDTH, 1, token < tokens, channel, single + noise[None, :], WIDTH)


def add_positions(plan: Plan, atoms: Tensor, x: Tensor, given: Tensors) -> Tensor:
    """`atoms + position(x)`, for each sample."""
    result = plan.new((*x.shape[:3], atoms.shape[-1]), torch.float32)
    with plan.once():
        weight = plan.dense(given["position_weight"])
    grid, settings = by_rows(plan, result)
    plan.launch(positions_kernel, grid, atoms, x, weight, result, samples=x.shape[1], atoms=x.shape[2], **settings)
    return result


@triton.jit(do_not_specialize=["count", "samples", "atoms"])
def positions_kernel(
    Atoms, X, Weight, Result, count, samples, atoms,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
    row, inside = own_rows(count, BLOCK)
    channel = tl.arange(0, SPAN)
    embedded = tl.zeros([BLOCK, SPAN], tl.float32)
    for axis in tl.static_range(3):
        weight = tl.load(Weight + 3 * channel + axis, channel < WIDTH, 0.0).to(tl.float32)
        embedded += tl.load(X + 3 * row + axis, inside, 0.0).to(tl.float32)[:, None] * weight[None, :]
    embedded += load_rows(Atoms, row // atoms // samples * atoms + row % atoms, inside, channel, WIDTH, WIDTH)
    store_channels(Result + row[:, None] * WIDTH, 1, inside, channel, embedded, WIDTH)


def position_updates(plan: Plan, q: Tensor, given: Tensors, eps: float, result: Tensor) -> None:
    """`update(LayerNorm(q))`."""
    with plan.once():
        weights = [plan.dense(given[f"update_{name}"]) for name in ("norm_weight", "norm_bias", "weight")]
    grid, settings = by_rows(plan, q)
    plan.launch(updates_kernel, grid, q, *weights, result, eps=eps, **settings)


@triton.jit(do_not_specialize=["count"])
def updates_kernel(
    Q, NormWeight, NormBias, Weight, Result, count, eps,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
    row, inside = own_rows(count, BLOCK)
    channel = tl.arange(0, SPAN)
    z = standardize(load_rows(Q, row, inside, channel, WIDTH, WIDTH), tl.where(inside, eps, 1.0), WIDTH)[0]
    z = z * load_vector(NormWeight, channel, WIDTH) + load_vector(NormBias, channel, WIDTH)
    for axis in tl.static_range(3):
        tl.store(Result + 3 * row + axis, tl.sum(z * load_vector(Weight + axis * WIDTH, channel, WIDTH), 1), inside)
