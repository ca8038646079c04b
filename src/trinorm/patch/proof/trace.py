"""One run of a module's own code on meta tensors, which costs no memory at any shape."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.patch import state
from trinorm.patch.call import Inputs
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.reads import Reads
from trinorm.patch.proof.shapes import blank, tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.twin import parts_of, twin_of
from trinorm.patch.proof.unfit import Unfit, own_code
from trinorm.patch.proof.verdicts import key_of
from trinorm.patch.proof.watch import Watch, running
from trinorm.patch.recipe import Recipe
from trinorm.patch.signature import Signature

# The model's chunked path, in one chunk, so that the operations are the same at every length.
_ONE_CHUNK = 1 << 30


class Trace(NamedTuple):
    key: str  # a fingerprint of all that a verdict depends on, but for the sizes
    sizes: list[int]
    largest: int  # the most elements of any tensor
    reads: Reads
    refusal: Unfit | None
    terms: Terms | None = None


class _Bare(nn.Parameter):
    """A real weight may have any attribute of a program's own, now or later."""

    def __getattr__(self, name: str) -> Any:
        if running.watch and not name.startswith("__"):
            running.watch.refuse(f"its forward asks a tensor for its {name}")
        raise AttributeError(name)


def trace(recipe: Recipe, module: nn.Module, form: Form, standing_for: Trace | None = None) -> Trace:
    form, reads = form.with_chunks(recipe.signature, _ONE_CHUNK), Reads(form.needs_gradient)

    def like(tensor: Tensor) -> Tensor:
        dtype = torch.float32 if form.is_sample and tensor.is_floating_point() else tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device="meta").as_subclass(_Bare)

    try:
        with own_code("meta tensors"), form.modes():
            twin = twin_in(form, recipe, module, like, _ONE_CHUNK, recipe.repeats)
            tensors = {name: blank(*each[:3]) for name, each in form.blanks.items()}
            given = recipe.probed(twin, {**form.arguments, **tensors})
            for name in (name for name, value in given.items() if isinstance(value, type)):
                raise Unfit(f"it is given {name}, whose effect is unknown")
            watch = Watch(recipe.terms(twin, given), form.device, recipe.called(given), is_own=True, reads=reads)
            watch.needs_gradient, weights = form.needs_gradient, list(weights_of(recipe, twin))
            with watch.over([*tensors_in(given), *weights]):
                result = call_own(twin, recipe.signature, given)
            returned = watch.numbers_of(result)
            for name in reads.names.intersection(form.tags):
                raise Unfit(f"its forward may ask an input for its {name}")
            if recipe.signature.is_outdated():
                raise Unfit("a default of its arguments has changed since patch")
    except Unfit as unfit:
        return Trace("", [], 0, reads, unfit)
    facts = (
        recipe.identity(),
        [(each.shape, each.dtype) for each in weights],
        {name: value for name, value in given.items() if state.is_plain(value)},
        {name: ([size == 1 for size in each.shape], *each[1:]) for name, each in form.blanks.items()},
        (form.device.type, form.autocast, form.has_grad_mode, form.needs_gradient, form.is_sample),
        returned,
        [part["training"] for part in parts_of(twin).values()],
    )
    # There, a constant that happens to equal one of the lengths has that length's name.
    label = (standing_for.terms if standing_for and standing_for.terms else watch.terms).label
    steps = [(name, tuple(map(label, constants)), context) for name, constants, context in watch.steps]
    return Trace(key_of(reads.fingerprint(), steps, facts), watch.sizes, watch.largest, reads, None, watch.terms)


def twin_in(
    form: Form, recipe: Recipe, module: nn.Module, values: Any, chunk: int | None, empty: Iterable[str] = ()
) -> Any:
    twin = twin_of(module, values, recipe.outline.stand_ins, {*recipe.called(form.arguments), *empty}, chunk)
    for part in parts_of(twin).values() if form.is_sample else ():
        part["training"] = False
    return twin


def weights_of(recipe: Recipe, twin: nn.Module) -> Iterator[Tensor]:
    """The tensors that the module's own code may use."""
    parts = {"": twin, **dict(state.descendants(twin))}
    for path, name in recipe.tensors_used():
        if path in parts and (tensor := state.tensors(parts[path]).get(name)) is not None:
            yield tensor


def call_own(twin: nn.Module, signature: Signature, given: Inputs) -> Any:
    first, *others = given
    return getattr(twin, signature.method)(given[first], **{name: given[name] for name in others})
