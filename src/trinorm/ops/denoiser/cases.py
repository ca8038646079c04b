"""The calls on which a denoiser is tuned, checked and compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import float32, int32

from trinorm.ops.denoiser.reference import Options
from trinorm.ops.denoiser.weights import (
    TRANSFORMERS,
    Widths,
    joint_shapes,
    key_shapes,
    layer_shapes,
    prefixed,
    transition_shapes,
)
from trinorm.ops.pair_bias_attention.cases import usual_settings
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.sizes import ceil_div

_USUAL = Widths(fourier=256, single=768, atom=128, token=768)
_PROJECTING = ("pair_norm_weight", "pair_norm_bias", "pair_weight")


def case(
    sizes: tuple[int, int, int, int],
    widths: Widths = _USUAL,
    heads: tuple[int, int] = (4, 16),
    window: tuple[int, int] = (32, 128),
    *,
    pair: int | None = None,
    dtype: torch.dtype = float32,
    precision: str | None = None,
    chains_keys: bool = False,
    keeps_tokens: bool = False,
    name: str = "",
) -> Case:
    """`sizes` are the batch, samples, tokens and atoms. With `pair`, the layers are OpenFold 3's or Protenix's."""
    shapes = joint_shapes(widths) | prefixed("conditioning", transition_shapes(widths.single, 2 * widths.single))
    for group in TRANSFORMERS:
        of_tokens = group == "transformer"
        width, condition = (widths.token, widths.single) if of_tokens else (widths.atom, widths.atom)
        layer = layer_shapes(width, condition, 2 * width, pair or 0, heads[of_tokens])
        layer |= key_shapes(width, condition) if pair and not of_tokens else {}
        absent = ("third_weight",) if pair else _PROJECTING
        shapes |= prefixed(group, {field: shape for field, shape in layer.items() if field not in absent})
    pairs = [pair or heads[group == "transformer"] for group in TRANSFORMERS]
    inputs = {field: blank(shape, dtype) for field, shape in shapes.items()}
    inputs |= _features(sizes, widths.single, (widths.atom, widths.atom), window, pairs, dtype)
    return Case(inputs, (1e-5, 1e-6, precision, chains_keys, keeps_tokens), name, leeway=2)


def _features(
    sizes: Sequence[int], single: int, atom: Sequence[int], window: Sequence[int], pairs: Sequence[int], dtype: Any
) -> dict[str, Any]:
    (batch, samples, tokens, atoms), (queries, keys) = sizes, window
    windows = ceil_div(atoms, queries)
    shapes = {"x": (samples, atoms, 3), "level": (), "single": (tokens, single), "mask": (tokens,)}
    shapes |= {"atoms": (atoms, atom[0]), "atom_condition": (atoms, atom[1]), "window_mask": (windows, keys)}
    for group, pair in zip(TRANSFORMERS, pairs, strict=True):
        shapes[f"{group}_pair"] = (tokens, tokens, pair) if group == "transformer" else (windows, queries, keys, pair)
    indices = {"atom_tokens": blank((batch, atoms), int32), "window_keys": blank((batch, windows, keys), int32)}
    return {name: blank((batch, *shape), dtype) for name, shape in shapes.items()} | indices


def _examples(on_gpu: bool) -> Iterator[Case]:
    if on_gpu:
        yield case((1, 1, 77, 608), precision="ieee", name="denoiser")
        yield case((2, 3, 45, 333), _USUAL._replace(single=384), pair=16, precision="bfloat16", chains_keys=True)
        yield case((1, 2, 45, 333), _USUAL._replace(single=384), pair=16, precision="tf32", keeps_tokens=True)
    else:
        yield case((1, 1, 3, 7), Widths(8, 12, 8, 16), (1, 1), (8, 12), precision="ieee", name="denoiser")


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    return (case((1, 1, 384, 3072), **settings) for settings in usual_settings(widths, dtype))


def _like(given: Tensors, options: Options) -> list[Case]:
    weights = {name: t for name, t in given.items() if t is not None and name.endswith(("_weight", "_bias"))}
    inputs = {name: blank(t.shape, t.dtype) for name, t in weights.items() if "." not in name}
    atom = [given[name].shape[-1] for name in ("atoms", "atom_condition")]
    pairs = [given[f"{group}_pair"].shape[-1] for group in TRANSFORMERS]
    cases = []
    for tokens in (1024, 384):
        window, single = given["encoder_pair"].shape[2:4], given["single"].shape[-1]
        features = _features((1, 1, tokens, 8 * tokens), single, atom, window, pairs, float32)
        own = {name: each if given[name] is None else each.to(given[name].dtype) for name, each in features.items()}
        cases.append(Case(inputs | own, options, leeway=2))
    return cases


CASES = Cases(_examples, _usual, _like)
