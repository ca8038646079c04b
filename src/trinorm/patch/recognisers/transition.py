"""A norm and a feed-forward layer, SwiGLU or ReLU, perhaps with a mask or the residual sum."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trinorm.ops.transition.api import TransitionWeights, transition
from trinorm.patch.layers import LayersRecipe
from trinorm.patch.probe import Inputs, Probe, Unfit
from trinorm.patch.recipe import Recogniser
from trinorm.patch.search import Search, shapes_of
from trinorm.patch.signature import PROBED_CHUNK

# ESMFold's single track. A language model's wider layers are bound by their products, and would be slow to probe.
_WIDEST = 1024


@dataclass(frozen=True)
class TransitionRecipe(LayersRecipe):
    options = ("precision",)
    takes_pairs = False

    chunks_skip_children: bool = False

    @property
    def description(self) -> str:
        return f"transition, {self.formula['activation']}" + ", adds its input" * self.formula["add_input"]

    @staticmethod
    def operation(x: Tensor, weights: dict[str, Tensor], mask: Tensor | None, **keywords: Any) -> Tensor:
        return transition(x, TransitionWeights(**weights), mask, **keywords)

    def through_children(self, given: Inputs) -> dict[str, Any]:
        return {name: None for name in self.signature.chunks if self.chunks_skip_children and given[name] is not None}


def _is_shaped_like(module: nn.Module) -> bool:
    """A norm, one or two linear maps from its width, and one more."""
    widths, linears = shapes_of(module)
    if len(widths) != 1 or widths[0] > _WIDEST or len(linears) not in (2, 3):
        return False
    return sum(shape[1] == widths[0] for shape in linears) >= len(linears) - 1


def _is_expected(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Transition")


def _recognise(module: nn.Module, probe: Probe) -> TransitionRecipe:
    if not _is_shaped_like(module):
        raise Unfit(f"it does not consist of a norm, at most {_WIDEST} wide, and two or three linear maps")

    def draw(width: int, eps: float) -> tuple[Tensor, Tensor]:
        mask = (probe.normal(2, 3, 3) + 1).relu()
        return probe.rows((2, 3, 3), (width,), (-4, 1)).requires_grad_(), mask.requires_grad_()

    search = Search(module, probe, TransitionRecipe, draw)
    out, hidden = search.out_shape
    formulas = [
        {"activation": activation, "add_input": add_input}
        for add_input in (False, True)[: 1 + (out == search.norms[0].width)]
        for activation in ("silu", "relu")
    ]
    guesses = [
        search.guesses(TransitionRecipe, ("norm",), "down", dict.fromkeys(roles, hidden), formulas)
        for roles in (("gate", "up"), ("up",))
    ]
    recipe = search.proven(itertools.chain(*guesses), "a SwiGLU or ReLU transition")
    # Boltz's chunks are slices of the children's weights.
    _, calls = search.watch({**search.inputs, **dict.fromkeys(recipe.signature.chunks, PROBED_CHUNK)})
    return dataclasses.replace(recipe, chunks_skip_children=search.out not in calls)


RECOGNISER = Recogniser(_is_shaped_like, _is_expected, _recognise)
