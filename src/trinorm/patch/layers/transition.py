"""A norm and a feed-forward layer, SwiGLU or ReLU, perhaps with a mask or the residual sum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trinorm.ops.transition.api import TransitionWeights, transition
from trinorm.patch.call import Call, Inputs
from trinorm.patch.layers.linear_maps import LayerRecipe
from trinorm.patch.layers.search import Search, find, shapes_of
from trinorm.patch.proof.terms import LAYERS, Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recogniser

# ESMFold's single track. A language model's wider layers are bound by their products, and would be slow to probe.
_WIDEST = 1024


@dataclass(frozen=True, kw_only=True)
class TransitionRecipe(LayerRecipe):
    options = ("precision",)
    takes_pairs = False

    @property
    def description(self) -> str:
        return f"transition, {self.formula['activation']}" + ", adds its input" * self.formula["add_input"]

    def apply(self, call: Call, x: Tensor, weights: dict[str, Tensor], mask: Any, **keywords: Any) -> Tensor:
        return call.launch(transition, x, TransitionWeights(**weights), mask, **keywords)

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(LAYERS | {self.formula.get("activation", "relu")}, (self.formula["eps"], self.width))

    def plain_flags(self, given: Inputs, needs_children: bool) -> dict[str, Any]:
        skips_children = needs_children and self.traits["chunks_skip_children"]
        return {name: None for name in self.signature.chunks if skips_children and given[name] is not None}


def _is_shaped_like(module: nn.Module) -> bool:
    """A norm, one or two linear maps from its width, and one more."""
    widths, linears = shapes_of(module)
    if len(widths) != 1 or widths[0] > _WIDEST or len(linears) not in (2, 3):
        return False
    return sum(shape[1] == widths[0] for shape in linears) >= len(linears) - 1


def _is_expected(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Transition")


def _guesses(search: Search) -> Iterator[LayerRecipe]:
    (out, hidden), skips = search.out_shape, bool(search.unknown.signature.chunks) and search.chunks_skip_children()
    formulas = [
        {"activation": activation, "add_input": add_input}
        for add_input in (False, True)[: 1 + (out == search.unknown.width)]
        for activation in ("silu", "relu")
    ]
    for roles in (("gate", "up"), ("up",)):
        yield from search.guesses(("norm",), "down", dict.fromkeys(roles, hidden), formulas, chunks_skip_children=skips)


def _candidates(module: nn.Module, judge: Examiner) -> Iterator[TransitionRecipe]:
    if not _is_shaped_like(module):
        raise Unfit(f"it does not consist of a norm, at most {_WIDEST} wide, and two or three linear maps")
    yield find(TransitionRecipe, module, judge, _guesses, "a SwiGLU or ReLU transition")


RECOGNISER = Recogniser(_is_shaped_like, _is_expected, _candidates)
