"""The parameters of one triangle update."""

from dataclasses import dataclass

from torch import Tensor

from trinorm.ops.arguments import field_names, weights_class, with_biases


@weights_class
@dataclass(frozen=True, kw_only=True, eq=False)
class TriangleWeights:
    """The parameters of `triangle_multiply`, for C channels and hidden width H, in `nn.Linear`'s layout.

    `left`, `right`, `left_gate` and `right_gate` are `[H, C]`, and `out` is `[C, H]`. `out_gate` is `[C, C]` for
    `gate="after"` and `[H, C]` for `gate="before"`. `norm_in` is `[C]`, and `norm_out` is `[H]`.
    """

    norm_in_weight: Tensor
    norm_in_bias: Tensor | None = None
    left_weight: Tensor
    left_bias: Tensor | None = None
    right_weight: Tensor
    right_bias: Tensor | None = None
    left_gate_weight: Tensor
    left_gate_bias: Tensor | None = None
    right_gate_weight: Tensor
    right_gate_bias: Tensor | None = None
    norm_out_weight: Tensor
    norm_out_bias: Tensor | None = None
    out_weight: Tensor
    out_bias: Tensor | None = None
    out_gate_weight: Tensor
    out_gate_bias: Tensor | None = None


NAMES = field_names(TriangleWeights)


def weight_shapes(width: int, hidden: int, gate_before: bool) -> dict[str, tuple[int, ...]]:
    """In the order of the fields."""
    projections = dict.fromkeys(("left", "right", "left_gate", "right_gate"), (hidden, width))
    last = {"norm_out": (hidden,), "out": (width, hidden), "out_gate": (hidden if gate_before else width, width)}
    return with_biases({"norm_in": (width,), **projections, **last})
