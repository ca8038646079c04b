"""The outer product mean and the pair-weighted average, whose first input is an alignment."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.nn.children import unadapted
from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.ops.outer_product_mean.api import OuterProductMeanWeights, outer_product_mean
from trinorm.ops.pair_weighted_average.api import PairWeightedAverageWeights, pair_weighted_average
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, OTHER_SHAPES, Call, Declined, Inputs
from trinorm.patch.proof.form import Blank, dense
from trinorm.patch.proof.terms import LAYERS, Terms
from trinorm.patch.proof.unfit import own_code
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.weights import Source

SEQUENCES, TOKENS = 3, 5  # of a sample


class AlignmentLayer(NamedTuple):
    """Where one model keeps such a layer's weights. With a role "pair" it is the average, else the outer product."""

    name: str
    inputs: tuple[str, ...]  # the forward's tensors: the alignment, the pairs if it averages, and perhaps a mask
    roles: Mapping[str, str]  # each child, with the roles of equal blocks of its rows
    formula: Callable[[Any], dict[str, Any]]  # from the module, its rule for the count or the mask
    tokens_first: bool = False  # whether the alignment and its mask are `[..., N, S]`
    mask_dtype: torch.dtype = torch.float32  # of a sample
    operations: tuple[str, ...] = ()  # beside those of the formula
    # With a chunk size, it loops over this many sequences at a time. A proof then takes no more, since other operations
    # at each depth would have it run the model's own code at full size.
    counts_in_steps: int | None = None

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            children = [module._modules.get(name) for name in self.roles]
            return all(each is not None and "weight" in unadapted(each)._parameters for each in children)

        return Recogniser(is_shaped_like, is_shaped_like, lambda module, judge: _candidates(self, module, judge))


@dataclass(frozen=True, kw_only=True)
class AlignmentRecipe(Recipe):
    options = ("precision", "memory")
    tolerance = 1e-3

    layer: AlignmentLayer
    averages: bool
    width: int
    pair_width: int
    formula: dict[str, Any]  # the operation's keyword arguments

    @property
    def description(self) -> str:
        return f"{'pair_weighted_average' if self.averages else 'outer_product_mean'}, {self.layer.name}"

    def claim(self) -> Any:
        return self.layer.name, self.layer.inputs, self.formula

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        return self.misfit(*self._tensors(given))

    def misfit(self, m: Any, z: Any, mask: Any) -> Declined | None:
        """The outer product needs no `z`."""
        floats = (m, z) if self.averages or z is not None else (m,)
        if not all(isinstance(each, Tensor) and each.dtype in FLOAT_DTYPES for each in floats):
            return NOT_PLAIN
        if m.dim() < 3 or m.shape[-1] != self.width:
            return OTHER_SHAPES
        tokens = self.sequences_first(m).shape[-2]
        if z is not None and tuple(z.shape) != (*m.shape[:-3], tokens, tokens, self.pair_width):
            return OTHER_SHAPES
        if mask is None or not isinstance(mask, Tensor):
            return None if mask is None else NOT_PLAIN
        whole = (z if self.averages else m).shape[:-1]
        sizes = zip(reversed(mask.shape), reversed(whole), strict=False)
        fits = 2 <= mask.dim() <= len(whole) and all(size == 1 or size == full for size, full in sizes)
        return None if fits else OTHER_SHAPES

    def compute(self, call: Call) -> Tensor:
        (m, z, mask), weights, options = self._tensors(call.given), call.weights[""], state.options_of(call.module)
        if self.averages:
            return self.average(call, weights, m, z, mask, **options).contiguous().to(call.manner.dtype)
        # Boltz's chunks add the bias in fp32 under autocast. A residual gives the result that dtype, with no rounding.
        tokens, zeros = self.sequences_first(m).shape[-2], m.new_zeros(self.pair_width, dtype=call.manner.dtype)
        residual = zeros.expand(*m.shape[:-3], tokens, tokens, -1)
        return self.outer_product(call, weights, m, mask, residual=residual, **options)

    def average(self, call: Call, weights: Inputs, m: Tensor, z: Tensor, mask: Any, **keywords: Any) -> Tensor:
        named, m = PairWeightedAverageWeights(**weights), self.sequences_first(m)
        return self.sequences_first(call.launch(pair_weighted_average, m, z, named, mask, **self.formula, **keywords))

    def outer_product(self, call: Call, weights: Inputs, m: Tensor, mask: Any, **keywords: Any) -> Tensor:
        named, mask = OuterProductMeanWeights(**weights), mask.mT if self.layer.tokens_first else mask
        return call.launch(outer_product_mean, self.sequences_first(m), named, mask, **self.formula, **keywords)

    def sequences_first(self, m: Tensor) -> Tensor:
        """And back."""
        return m.transpose(-3, -2) if self.layer.tokens_first else m

    def terms(self, twin: Any, given: Inputs) -> Terms:
        constants = (self.width, self.pair_width, *(each for each in self.formula.values() if type(each) is float))
        operations = LAYERS | {*self.layer.operations, *["softmax"] * self.averages}
        # A mask that fills takes the dtype's lowest number.
        fills = self.averages and "mask_penalty" not in self.formula
        return Terms(operations, constants, fills, shared=frozenset(() if self.averages else ("clamp",)))

    def samples(self) -> Iterator[Inputs]:
        m, z, mask = self.blanks()
        yield dict(zip(self.layer.inputs, (m, z, mask) if self.averages else (m, mask), strict=False))

    def blanks(self) -> tuple[Blank, Blank, Blank]:
        """A sample's alignment, pairs and mask."""
        rows = (2, TOKENS, SEQUENCES) if self.layer.tokens_first else (2, SEQUENCES, TOKENS)
        mask = dense(*(2, TOKENS, TOKENS) if self.averages else rows)._replace(dtype=self.layer.mask_dtype)
        return dense(*rows, self.width), dense(2, TOKENS, TOKENS, self.pair_width), mask

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        # Boltz's `chunk_heads` has the class `bool` as its default.
        flags = {name: True for name in self.signature.chunks if given[name] is bool or given[name] is type}
        return self.shallow({**super().probed(twin, given), **flags}, self.signature.chunks, *self.layer.inputs[:2])

    def shallow(self, given: Inputs, chunks: tuple[str, ...], m: str, mask: str) -> Inputs:
        """The arguments, with no more sequences than one step of the count takes."""
        most = self.layer.counts_in_steps
        if most is None or all(type(given[name]) is not int for name in chunks) or given[m].shape[-3] <= most:
            return given
        return {**given, m: given[m][..., :most, :, :], mask: given[mask][..., :most, :]}

    def _tensors(self, given: Inputs) -> tuple[Any, Any, Any]:
        m, *others = [given[name] for name in self.layer.inputs] + [None]
        return (m, others[0], others[1]) if self.averages else (m, None, others[0])


def _candidates(layer: AlignmentLayer, module: nn.Module, judge: Examiner) -> Iterator[AlignmentRecipe]:
    outline, signature = judge.outline(module), judge.signature(module, len(layer.inputs))
    if signature.inputs != layer.inputs:
        return
    parts: dict[str, Any] = dict(state.descendants(module))
    sources = tuple(
        Source(path, "weight", "bias" if "bias" in state.tensors(parts[path]) else None, tuple(roles.split()))
        for path, roles in layer.roles.items()
    )
    by_role = {each.roles[0]: parts[each.path] for each in sources}
    with own_code(f"the sizes of {layer.name}'s layer"):
        formula = {"eps": by_role["norm"].eps, **layer.formula(module)}
        width, pair_width = (len(each.weight) for each in (by_role["norm"], by_role.get("pair_norm", by_role["out"])))
    yield AlignmentRecipe(
        signature=signature,
        outline=outline,
        sources={"": sources},
        layer=layer,
        averages="pair" in by_role,
        width=width,
        pair_width=pair_width,
        formula=formula,
    )
