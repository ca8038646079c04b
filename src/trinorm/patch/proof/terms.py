"""The torch operations and constants that a formula has a use for."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from trinorm.patch.proof.unfit import Unfit


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They tell the host about a tensor, but not about its values.
QUERIES = _names(
    "shape size dim ndim ndimension numel len stride dtype device is_cuda is_cpu is_meta is_nested is_sparse layout "
    "is_contiguous is_floating_point is_complex requires_grad element_size itemsize result_type hash"
)
# These move or fill values, and compute none. Their integers are sizes, and so differ between calls.
RESHAPES = _names("view reshape unflatten expand broadcast_to view_as reshape_as expand_as unfold")
SELECTIONS = _names("getitem setitem narrow select")
FACTORIES = _names("empty zeros ones new_empty new_zeros new_ones empty_like zeros_like ones_like")
SIZED = (
    RESHAPES
    | SELECTIONS
    | FACTORIES
    | _names("split split_with_sizes chunk pad repeat repeat_interleave arange rand randn")
)
MOVES = SIZED - _names("pad unfold arange rand randn") | _names(
    "permute transpose swapaxes movedim moveaxis t T mT flatten squeeze unsqueeze unbind contiguous clone copy "
    "to type type_as float double half bfloat16 cat concat stack"
)
PRODUCTS = _names("linear matmul mm bmm einsum conv2d scaled_dot_product_attention")

NORMS = MOVES | _names(
    "add radd sub rsub mul rmul multiply div rdiv truediv rtruediv true_divide divide neg addcmul reciprocal pow "
    "square sqrt rsqrt sum mean var std var_mean std_mean norm linalg_vector_norm layer_norm rms_norm"
)
GATED_NORMS = NORMS | _names("sigmoid silu")
LAYERS = GATED_NORMS | _names("linear matmul mm bmm einsum")
ATTENTION = LAYERS | _names("softmax scaled_dot_product_attention")

_BASIC = (0, 0.5, 1, 2)
# Added to a logit, it drops the key.
_LEAST_MASKING = 1e4


class Step(NamedTuple):
    """One operation that a forward ran."""

    name: str
    constants: tuple[Any, ...]
    context: tuple[Any, ...] = ()  # its operands' numbers, its other arguments and its result's form


class Terms(NamedTuple):
    operations: frozenset[str]
    constants: tuple[float, ...] = ()  # beside 0, 1/2, 1 and 2. Signs and reciprocals count too.
    masks_logits: bool = False
    # Constants that follow from the shapes, by name. The forward must use each.
    lengths: Mapping[str, float] = {}
    # Further operations. Like further constants, each use must be one that trinorm's code for the module makes too.
    shared: frozenset[str] = frozenset()
    idle: frozenset[tuple[str, tuple[Any, ...]]] = frozenset()  # those of them, with constants, that it may leave out
    # Inputs such as masks and indices, and further operations for what is computed from those alone.
    features: Sequence[Any] = ()
    on_features: frozenset[str] = frozenset()

    def label(self, constant: Any) -> Any:
        for name, length in self.lengths.items():
            if not isinstance(constant, str) and _is_among(constant, (length,)):
                return name
        return constant

    def admit(self, name: str, is_on_features: bool = False) -> None:
        """Called before the operation runs."""
        if is_on_features and name in self.on_features:
            return
        if name not in self.operations and name not in self.shared and not name.startswith("child "):
            raise Unfit(_objection(Step(name, ())))

    def check(self, own: Iterable[Step], ours: Iterable[Step]) -> None:
        own, operations = list(own), self.operations | self.on_features
        matches = Counter(step[:2] for step in ours)
        for step in own:
            if step[:2] not in self.idle and not (step.name in operations and all(map(self._knows, step.constants))):
                matches[step[:2]] -= 1
                if matches[step[:2]] < 0:
                    raise Unfit(_objection(step))
        for name in self.lengths.keys() - {constant for step in own for constant in step.constants}:
            raise Unfit(f"its forward does not use the {name}")

    def _knows(self, constant: Any) -> bool:
        if isinstance(constant, str):
            return constant in self.lengths
        return _is_among(constant, (*_BASIC, *self.constants)) or (
            self.masks_logits and abs(constant) >= _LEAST_MASKING
        )


def _is_among(constant: float, known: Iterable[float]) -> bool:
    size = abs(constant)
    return any(math.isclose(size, each, rel_tol=1e-7) or math.isclose(size * each, 1, rel_tol=1e-7) for each in known)


def _objection(step: Step) -> str:
    if step.name in ("bool", "item", "tolist", "numpy", "int", "index", "equal", "allclose", "data_ptr", "host float"):
        return "its forward reads a tensor on the host"
    if step.name.startswith(("dropout", "rand", "bernoulli", "normal", "uniform")):
        return "its forward draws other random numbers than trinorm's"
    if step.name.startswith("child "):
        return f"its forward calls its {step.name} otherwise than trinorm's"
    constants = f" with {', '.join(map(str, step.constants))}" if step.constants else ""
    return f"its forward runs {step.name}{constants}, which the formula has no use for"
