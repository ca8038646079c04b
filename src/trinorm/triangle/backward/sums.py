"""How each stage's kernels lay out their fp32 sums for the weights' gradients, at the packed weights' widths."""

from torch import Tensor

from trinorm.triangle.packing import padded_widths
from trinorm.triangle.spec import Spec

# Gradients by the names of `TriangleWeights`' fields.
Sums = dict[str, Tensor]


def finish_vector_length(spec: Spec) -> int:
    width, hidden, gate = padded_widths(spec)
    return 2 * hidden + spec.has_bias * (width + gate)


def name_finish_sums(spec: Spec, out: Tensor, gate: Tensor, vectors: Tensor) -> Sums:
    """`vectors` holds the norm's weight and bias, then the biases of `out` and `out_gate` if any map has one."""
    width, hidden, _ = padded_widths(spec)
    sums = {
        "out_weight": out[: spec.width, : spec.hidden],
        "out_gate_weight": gate[: spec.gate_width, : spec.width],
        "norm_out_weight": vectors[: spec.hidden],
        "norm_out_bias": vectors.narrow(0, hidden, spec.hidden),
    }
    if spec.has_bias:
        sums["out_bias"] = vectors.narrow(0, 2 * hidden, spec.width)
        sums["out_gate_bias"] = vectors.narrow(0, 2 * hidden + width, spec.gate_width)
    return sums


def project_vector_length(spec: Spec) -> int:
    width, hidden, _ = padded_widths(spec)
    return 2 * width + spec.has_bias * 2 * hidden


def name_project_sums(spec: Spec, side: str, maps: Tensor, vectors: Tensor, with_norm: bool) -> Sums:
    """`maps` holds the values' rows, then the gates'. `vectors` holds the norm's weight and bias, then their biases."""
    width, hidden, _ = padded_widths(spec)
    sums = {}
    for first, layer in ((0, side), (hidden, f"{side}_gate")):
        sums[f"{layer}_weight"] = maps[first : first + spec.hidden, : spec.width]
        if spec.has_bias:
            sums[f"{layer}_bias"] = vectors.narrow(0, 2 * width + first, spec.hidden)
    if with_norm:
        sums["norm_in_weight"], sums["norm_in_bias"] = vectors[: spec.width], vectors.narrow(0, width, spec.width)
    return sums
