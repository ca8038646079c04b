"""The proof of a recipe for calls of one form.

1. The module's own code runs on meta tensors of the call's shapes. An operation that the formula has no use for, or any
   side effect, ends the proof. What the code read becomes its guards.
2. If that code and those operations have a verdict already, it holds.
3. Otherwise values, and gradients if the call needs them, are compared: at a small shape if that takes the same
   operations, and else at the call's own.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trinorm.patch.call import Declined, read_manner
from trinorm.patch.proof import verdicts
from trinorm.patch.proof.compare import compare_as_called, compare_exactly
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.guards import Proof
from trinorm.patch.proof.trace import Trace, trace
from trinorm.patch.proof.twin import parts_of
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Recipe

# Sizes below this one stay in a probe: they count samples or templates, which code may loop over.
_LEAST_LENGTH = 5
_MOST_SMALL_ELEMENTS = 1 << 21
# Of any tensor in a proof. Without its kernels, a model's own code may take far more memory than the user's job has.
_MOST_ELEMENTS = 1 << 29
_MOST_VERDICTS = 64  # for one set of operations


class Untimely(Exception):
    """The proof would have to compute, and may not now."""


def prove(recipe: Recipe, module: nn.Module, form: Form, may_compute: Callable[[bool], bool]) -> Proof:
    """For a thread of its own. `may_compute` is told whether that would be at the call's own, large shape."""
    real = trace(recipe, module, form)
    guards = real.reads.guards(parts_of(module))
    if real.refusal:
        return Proof(guards, Declined(str(real.refusal)))
    known = verdicts.recall(real.key) or []
    found = next((each for each in known if _fits(real.sizes, each["sizes"])), None)
    if found is None:
        try:
            found = _compare(recipe, module, form, real, may_compute)
        except Unfit as unfit:
            return Proof(guards, Declined(str(unfit)))
        verdicts.remember(real.key, [*known[1 - _MOST_VERDICTS :], found])
    return Proof(guards, Declined(found["refusal"]) if "refusal" in found else read_manner(found["manner"]))


def searched(recipe: Recipe, module: nn.Module, form: Form, search: Callable[[], Any], *facts: Any) -> Any:
    """What `search` finds, as JSON, for a module whose formula is not known yet. `recipe` stands for any.

    `facts` are all else that the search depends on.
    """
    watched = trace(recipe, module, form)
    if watched.refusal:
        raise watched.refusal
    found = verdicts.recall(key := verdicts.key_of(watched.key, watched.sizes, "search", facts))
    if found is None:
        found = verdicts.remember(key, _outcome_of("found", search))
    if "refusal" in found:
        raise Unfit(found["refusal"])
    return found["found"]


def _compare(recipe: Recipe, module: nn.Module, form: Form, real: Trace, may_compute: Any) -> dict[str, Any]:
    probe, seen, sizes = _smallest_alike(recipe, module, form, real)
    if seen.largest > _MOST_ELEMENTS:
        raise Unfit("its operations depend on its shapes, which are too large for a proof")
    is_small = form.is_sample or all(math.prod(each.shape) <= _MOST_SMALL_ELEMENTS for each in probe.blanks.values())
    if not may_compute(not is_small):
        raise Untimely

    def manner() -> str:
        exact = compare_exactly(recipe, module, probe) if is_small else None
        dtypes = {each.dtype for each in probe.blanks.values()} | {each.dtype for each in module.parameters()}
        is_exact = probe.device.type == "cpu" and not probe.autocast and dtypes == {torch.float32}
        if exact and (probe.is_sample or is_exact):
            return exact.as_text()
        return compare_as_called(recipe, module, probe, is_small).as_text()

    return {"sizes": sizes, **_outcome_of("manner", manner)}


def _smallest_alike(recipe: Recipe, module: nn.Module, form: Form, real: Trace) -> tuple[Form, Trace, list[Any]]:
    """A form that takes the same operations, with its trace and its fixed sizes."""
    # Code that halves a length takes other slices of an odd one.
    small = _with_lengths(recipe, form, lambda rank, size: min(size, _LEAST_LENGTH + 2 * rank + 1 - size % 2))
    # Protenix's transition goes by its last length alone.
    long = small.resized(
        {name: _with_last_length(each.shape, form.blanks[name].shape) for name, each in small.blanks.items()}
    )
    for probe in (small, long):
        if probe != form and (seen := trace(recipe, module, probe, real)).key == real.key:
            sizes = _fixed_sizes(recipe, module, probe, seen, real)
            if _fits(real.sizes, sizes):
                return probe, seen, sizes
    return form, real, _fixed_sizes(recipe, module, form, real, real)


def _with_last_length(small: tuple[int, ...], real: tuple[int, ...]) -> tuple[int, ...]:
    last = max((axis for axis, size in enumerate(small) if size != real[axis]), default=0)
    return (*small[:last], *real[last:])


def _outcome_of(name: str, find: Callable[[], Any]) -> dict[str, Any]:
    try:
        return {name: find()}
    except Unfit as unfit:
        # An error may be one of the moment, so it is not for later processes.
        if unfit.__cause__:
            raise
        return {"refusal": str(unfit)}


def _with_lengths(recipe: Recipe, form: Form, change: Callable[[int, int], int]) -> Form:
    """`change` gets each length's rank among them, and the length."""
    lengths: set[int] = set()
    recipe.resized(form.arguments, lambda size: lengths.add(size) or size)  # type: ignore[func-returns-value]
    ranked = sorted(size for size in lengths if size >= _LEAST_LENGTH)
    changed = {size: change(rank, size) for rank, size in enumerate(ranked)}
    return form.resized(recipe.resized(form.arguments, lambda size: changed.get(size, size)))


def _fixed_sizes(recipe: Recipe, module: nn.Module, form: Form, seen: Trace, real: Trace) -> list[int | None]:
    """The sizes that do not follow the lengths, such as a number of heads. A verdict holds for those only."""
    longer = trace(recipe, module, _with_lengths(recipe, form, lambda rank, size: size + 2), real)
    others = longer.sizes if longer.key == seen.key else seen.sizes
    return [size if size == other else None for size, other in zip(seen.sizes, others, strict=True)]


def _fits(sizes: list[int], fixed: list[int | None]) -> bool:
    return all(each is None or each == size for size, each in zip(sizes, fixed, strict=True))
