"""Triangle attention, around either node."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.ops.triangle_attention.api import TriangleAttentionWeights, triangle_attention
from trinorm.patch.call import Call, Declined, Inputs, Manner
from trinorm.patch.layers.linear_maps import LayerRecipe
from trinorm.patch.layers.search import Search, find, shapes_of
from trinorm.patch.proof.terms import ATTENTION, Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recogniser


@dataclass(frozen=True, kw_only=True)
class AttentionRecipe(LayerRecipe):
    options = ("precision", "memory")
    takes_pairs = True

    @property
    def description(self) -> str:
        return f"triangle_attention, {self.formula['node']}"

    def apply(self, call: Call, x: Tensor, weights: dict[str, Tensor], mask: Any, **keywords: Any) -> Tensor:
        return call.launch(triangle_attention, x, TriangleAttentionWeights(**weights), whole_keys(mask), **keywords)

    def keywords(self, given: Inputs, manner: Manner) -> dict[str, Any]:
        if given.get("transpose_bias", False) == self.signature.defaults.get("transpose_bias", False):
            return self.formula
        return {**self.formula, "transpose_bias": not self.formula["transpose_bias"]}

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(ATTENTION, (self.formula["eps"], self.width, self.traits.get("head", 1) ** 0.5), masks_logits=True)

    def misfit(self, x: Any, mask: Any) -> Declined | None:
        if isinstance(mask, Tensor) and mask.requires_grad:
            return Declined("its mask needs a gradient")
        return super().misfit(x, mask)


def whole_keys(mask: Tensor | None) -> Tensor | None:
    """Models add `inf * (mask - 1)` to the logits, which drops a key whose mask is a fraction too."""
    return mask if mask is None or mask.dtype is torch.bool else mask >= 1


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


def _guesses(search: Search) -> Iterator[LayerRecipe]:
    heads, (width, hidden) = min(shape[0] for shape in search.readers.values()), search.out_shape
    if width == search.unknown.width and hidden % heads == 0:
        rows = {**dict.fromkeys(("query", "key", "value", "gate"), hidden), "pair": heads}
        formulas = [{"node": node, "transpose_bias": flip} for flip in (False, True) for node in ("starting", "ending")]
        yield from search.guesses(("norm",), "out", rows, formulas, head=hidden // heads)


def _candidates(module: nn.Module, judge: Examiner) -> Iterator[AttentionRecipe]:
    if not _is_shaped_like(module):
        raise Unfit("it does not consist of a norm and the attention's linear maps")
    yield find(AttentionRecipe, module, judge, _guesses, "triangle attention")


RECOGNISER = Recogniser(_is_shaped_like, _is_expected, _candidates)
