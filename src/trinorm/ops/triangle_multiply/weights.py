"""The parameters of one triangle update."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from torch import Tensor
from torch.utils import _pytree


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


# Below the API, weights travel as a flat sequence in the order of the fields.
FlatWeights = Sequence[Tensor | None]
NAMES = tuple(field.name for field in fields(TriangleWeights))


def flatten(weights: TriangleWeights) -> list[Tensor | None]:
    return [getattr(weights, name) for name in NAMES]


def unflatten(tensors: FlatWeights) -> TriangleWeights:
    return TriangleWeights(**dict(zip(NAMES, tensors, strict=True)))  # type: ignore[arg-type]


def expected_shapes(width: int, hidden: int, gate_before: bool) -> list[tuple[int, ...]]:
    projection = (hidden, width)
    out_gate = projection if gate_before else (width, width)
    layers = [(width,), projection, projection, projection, projection, (hidden,), (width, hidden), out_gate]
    return [shape for layer in layers for shape in (layer, layer[:1])]


def _present(weights: TriangleWeights) -> tuple[list[Tensor], list[str]]:
    # A missing bias is no leaf, so that `tree_map` and `vmap` meet tensors alone.
    names = [name for name in NAMES if getattr(weights, name) is not None]
    return [getattr(weights, name) for name in names], names


def _present_with_keys(weights: TriangleWeights) -> tuple[list[tuple[_pytree.KeyEntry, Tensor]], list[str]]:
    tensors, names = _present(weights)
    return [(_pytree.GetAttrKey(name), tensor) for name, tensor in zip(names, tensors, strict=True)], names


_pytree.register_pytree_node(
    TriangleWeights,
    _present,
    lambda tensors, names: TriangleWeights(**dict(zip(names, tensors, strict=True))),
    serialized_type_name="trinorm.TriangleWeights",
    flatten_with_keys_fn=_present_with_keys,
)
