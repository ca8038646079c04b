"""The recipe of a module that consists of norms and linear maps, whose weights go to one operation."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, OTHER_SHAPES, Call, Declined, Inputs, Manner
from trinorm.patch.proof.form import dense
from trinorm.patch.recipe import Recipe

NEEDS_GRADIENT = Declined("an in-place call needs a gradient")
_LENGTH = 5


@dataclass(frozen=True, kw_only=True)
class LayerRecipe(Recipe):
    """The module's forward takes an input, perhaps a mask, and flags."""

    takes_pairs: ClassVar[bool]  # the input is [..., N, N, C], and the mask has both Ns

    width: int
    formula: dict[str, Any] = field(default_factory=dict)  # the operation's keyword arguments
    traits: dict[str, Any] = field(default_factory=dict)  # what else the search has found
    has_cuequivariance: bool = False

    @abstractmethod
    def apply(self, call: Call, x: Tensor, weights: dict[str, Tensor], mask: Any, **keywords: Any) -> Tensor:
        """Launch the operation."""

    def keywords(self, given: Inputs, manner: Manner) -> dict[str, Any]:
        """The operation's keyword arguments for a call with these flags."""
        return self.formula

    def plain_flags(self, given: Inputs, needs_children: bool) -> dict[str, Any]:
        """The flags to change in a fallback, which otherwise keeps the model's own kernels."""
        flags = self.signature.on_cuequivariance(given)
        return {flag.name: flag.plain for flag in flags} if not self.has_cuequivariance else {}

    def claim(self) -> Any:
        return self.width, self.formula, self.traits

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        return self.misfit(*self.tensors(given))

    def misfit(self, x: Any, mask: Any) -> Declined | None:
        if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES or not (mask is None or isinstance(mask, Tensor)):
            return NOT_PLAIN
        return None if self._fits(x, mask) else OTHER_SHAPES

    def compute(self, call: Call) -> Tensor:
        (x, mask), keywords = self.tensors(call.given), self.keywords(call.given, call.manner)
        y = self.apply(call, x, call.weights[""], mask, **keywords, **state.options_of(call.module))
        # With either flag the result has the input's dtype.
        is_flagged = keywords.get("inplace") or (keywords.get("add_input") and not self.formula.get("add_input"))
        return y if y.dtype == call.manner.dtype or is_flagged else y.to(call.manner.dtype)

    def samples(self) -> Iterator[Inputs]:
        leading = (2, _LENGTH, _LENGTH)
        yield dict(zip(self.signature.inputs, (dense(*leading, self.width), dense(*leading)), strict=False))

    def channels(self, name: str) -> int:
        return 0 if name in self.signature.inputs[1:] else super().channels(name)

    def fall_back(self, own: Any, module: Any, args: Any, kwargs: Any, declined: Declined) -> Any:
        given = self.signature.bind(args, kwargs)
        changes = {} if given is None else self.plain_flags(given, declined.needs_children)
        if given is None or not changes:
            return own(module, *args, **kwargs)
        with _mixing_dtypes(self.tensors(given)[0]):
            return self.call_changed(own, module, given, changes)

    def call_changed(self, own: Any, module: Any, given: Inputs, changes: dict[str, Any]) -> Any:
        return own(module, **{**given, **changes})

    def tensors(self, given: Inputs) -> tuple[Any, Any]:
        names = self.signature.inputs
        return given[names[0]], given[names[1]] if len(names) > 1 else None

    def _fits(self, x: Tensor, mask: Tensor | None) -> bool:
        shape, whole = tuple(x.shape), 2 if self.takes_pairs else 0
        if len(shape) <= whole or shape[-1] != self.width or (whole and shape[-3] != shape[-2]):
            return False
        if mask is None or (given := tuple(mask.shape)) == shape[:-1]:
            return True
        if not whole <= len(given) < len(shape) or (whole and given[-2:] != shape[-3:-1]):
            return False
        sizes = shape[len(shape) - 1 - len(given) : -1]
        return all(size == 1 or size == full for size, full in zip(given, sizes, strict=True))


def _mixing_dtypes(x: Any) -> contextlib.AbstractContextManager[Any]:
    """Boltz's plain path widens a tensor on the way, and its 16-bit weights take that only under autocast."""
    if type(x) is Tensor and x.is_cuda and x.dtype.itemsize == 2 and not torch.is_autocast_enabled("cuda"):
        return torch.autocast("cuda", x.dtype)
    return contextlib.nullcontext()
