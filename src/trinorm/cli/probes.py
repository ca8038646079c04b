"""One small call of each operation, beside the same thing in plain torch operations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import trinorm
from trinorm.bench.definition import plain_update
from trinorm.ops.triangle_multiply.weights import NAMES, expected_shapes
from trinorm.tuning.tunable import scratch

Function = Callable[..., Tensor | Sequence[Tensor]]

_EPS = 1e-5


@dataclass(frozen=True)
class Probe:
    operation: str
    inputs: Mapping[str, Tensor]
    ours: Function
    plain: Function


def probes(device: torch.device) -> Iterator[Probe]:
    # On a GPU, large enough for the kernels that real models get. Elsewhere, small enough for Triton's interpreter.
    on_gpu = device.type == "cuda"
    rows, width = (4099, 768) if on_gpu else (9, 48)
    length, channels = (100, 128) if on_gpu else (6, 16)
    dtype = torch.bfloat16

    def draw(**shapes: Sequence[int]) -> dict[str, Tensor]:
        return {
            name: scratch(*shape, dtype=dtype, device=device, seed=seed) / (shape[1] ** 0.5 if len(shape) == 2 else 1)
            for seed, (name, shape) in enumerate(shapes.items())
        }

    x, affine = (2, rows, width), (width,)

    def plain_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, affine, weight, bias, _EPS)

    def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, affine, weight, _EPS)

    yield Probe(
        "layer_norm",
        draw(x=x, weight=affine, bias=affine),
        lambda x, weight, bias: trinorm.layer_norm(x, affine, weight, bias, _EPS),
        plain_layer_norm,
    )
    yield Probe(
        "rms_norm",
        draw(x=x, weight=affine),
        lambda x, weight: trinorm.rms_norm(x, affine, weight, _EPS),
        plain_rms_norm,
    )
    yield Probe(
        "add_layer_norm",
        draw(x=x, residual=x, weight=affine, bias=affine),
        lambda x, residual, weight, bias: trinorm.add_layer_norm(x, residual, affine, weight, bias, _EPS),
        lambda x, residual, weight, bias: (plain_layer_norm(x + residual, weight, bias), x + residual),
    )
    yield Probe(
        "add_rms_norm",
        draw(x=x, residual=x, weight=affine),
        lambda x, residual, weight: trinorm.add_rms_norm(x, residual, affine, weight, _EPS),
        lambda x, residual, weight: (plain_rms_norm(x + residual, weight), x + residual),
    )
    yield Probe(
        "layer_norm_transpose",
        draw(x=x, weight=affine, bias=affine),
        lambda x, weight, bias: trinorm.layer_norm_transpose(x, weight, bias, _EPS, layout="bnd->bdn"),
        lambda x, weight, bias: plain_layer_norm(x, weight, bias).mT,
    )

    shapes = dict(zip(NAMES, expected_shapes(channels, channels, gate_before=False), strict=True))
    without_linear_biases = {name: shapes[name] for name in NAMES if name.startswith("norm") or "bias" not in name}
    inputs = draw(x=(1, length, length, channels), **without_linear_biases)
    mask = scratch(1, length, length, dtype=dtype, device=device, seed=len(inputs)) > -1

    def triangle(direction: str) -> Probe:
        return Probe(
            f"triangle_multiply {direction}",
            inputs,
            lambda x, **weights: trinorm.triangle_multiply(
                x, trinorm.TriangleWeights(**weights), mask, direction=direction
            ),
            lambda x, **weights: plain_update(x, weights, mask, direction),
        )

    yield from map(triangle, ("outgoing", "incoming"))
