"""Triangle attention, around either node."""

import dataclasses
import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import Tensor, nn

from trinorm.ops.triangle_attention.api import TriangleAttentionWeights, triangle_attention
from trinorm.patch.layers import LayersRecipe, Ready
from trinorm.patch.probe import Inputs, Probe, Unfit
from trinorm.patch.recipe import Recogniser
from trinorm.patch.search import Search, shapes_of
from trinorm.patch.signature import CUEQUIVARIANCE_FLAGS, Flags

_LENGTH = 5


@dataclass(frozen=True)
class AttentionRecipe(LayersRecipe):
    options = ("precision", "memory")
    takes_pairs = True
    # `inplace_safe` reuses only the normalized copy, whose dtype the result then has.
    switches = ("transpose_bias", "inplace_safe")

    has_cuequivariance: bool = False

    @property
    def description(self) -> str:
        return f"triangle_attention, {self.formula['node']}"

    @staticmethod
    def operation(x: Tensor, weights: dict[str, Tensor], mask: Tensor | None, **keywords: Any) -> Tensor:
        return triangle_attention(x, TriangleAttentionWeights(**weights), mask, **keywords)

    def keywords(self, given: Inputs) -> dict[str, Any]:
        if given.get("transpose_bias", False) == self.signature.defaults.get("transpose_bias", False):
            return self.formula
        return {**self.formula, "transpose_bias": not self.formula["transpose_bias"]}

    def prepare(self, module: Any, x: Any, mask: Any, flags: Flags = ()) -> Ready | str:
        if getattr(mask, "requires_grad", False):
            return "its mask needs a gradient"
        return super().prepare(module, x, mask, flags)

    def through_children(self, given: Inputs) -> dict[str, Any]:
        # The kernel paths call the children, and spare the memory of the logits.
        if self.has_cuequivariance:
            return {}
        changes: dict[str, Any] = {name: False for name in CUEQUIVARIANCE_FLAGS if given.get(name)}
        if given.get("triangle_attention") == "cuequivariance":
            changes["triangle_attention"] = "torch"
        return changes


def _is_shaped_like(module: nn.Module) -> bool:
    """A norm, and linear maps with as many weights as five of one size and a row for each head."""
    widths, linears = shapes_of(module)
    if len(widths) != 1 or len(linears) < 3 or len(module._modules) < 2:
        return False
    heads = min(shape[0] for shape in linears)
    hidden, rest = divmod(sum(shape.numel() for shape in linears) - heads * widths[0], 5 * widths[0])
    return heads > 0 and rest == 0 and hidden % heads == 0 and (widths[0], hidden) in linears


def _is_expected(module: nn.Module) -> bool:
    return re.search(r"Tri(angle|angular)?Att", type(module).__name__) is not None


def _recognise(module: nn.Module, probe: Probe) -> AttentionRecipe:
    if not _is_shaped_like(module):
        raise Unfit("it does not consist of a norm and the attention's linear maps")

    def draw(width: int, eps: float) -> tuple[Tensor, Tensor]:
        # Models differ in rows that keep no key, which are padding.
        x = probe.rows((2, _LENGTH, _LENGTH), (width,), (-4, 1))
        return x.requires_grad_(), probe.switches(2, _LENGTH, _LENGTH, square=True)

    search = Search(module, probe, AttentionRecipe, draw)
    heads, (width, hidden) = min(shape[0] for shape in search.readers.values()), search.out_shape
    if width != search.norms[0].width or hidden % heads:
        raise Unfit("it does not compute triangle attention")
    rows = {**dict.fromkeys(("query", "key", "value", "gate"), hidden), "pair": heads}
    formulas = [{"node": node, "transpose_bias": flip} for flip in (False, True) for node in ("starting", "ending")]
    recipe = search.proven(search.guesses(AttentionRecipe, ("norm",), "out", rows, formulas), "triangle attention")
    if "transpose_bias" in recipe.signature.switches:
        search.compare(recipe, transpose_bias=not recipe.signature.defaults.get("transpose_bias"))
    return dataclasses.replace(recipe, has_cuequivariance=find_spec("cuequivariance_torch") is not None)


RECOGNISER = Recogniser(_is_shaped_like, _is_expected, _recognise)
