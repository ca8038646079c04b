"""The proof of a sampler's loop, which reads values on the host, and so cannot be watched on meta tensors.

It is run on the CPU beside ours, around a stand-in for the denoiser: for a few steps at each new size, and once
for all its steps at a small one. The tensors that it should only pass on to the denoiser are meta tensors.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.ops.reverse_step.api import REVERSE_STEP
from trinorm.patch import state
from trinorm.patch.call import Declined, Inputs, Manner
from trinorm.patch.proof import verdicts
from trinorm.patch.proof.guards import Proof
from trinorm.patch.proof.outcome import error
from trinorm.patch.proof.reads import Reads
from trinorm.patch.proof.shapes import mapped, tensors_in
from trinorm.patch.proof.terms import QUERIES, Step, Terms
from trinorm.patch.proof.trace import call_own
from trinorm.patch.proof.twin import twin_of
from trinorm.patch.proof.unfit import Unfit, own_code
from trinorm.patch.proof.watch import Watch
from trinorm.patch.recipe import Recipe

# The operations that are not smooth, with their constants. No comparison of values could be trusted to see them.
Kinks = Mapping[str, tuple[float, ...]]
IN_FP32 = Manner(torch.float32)
_FEW_STEPS, _FEW_ATOMS = 3, 10


class Loop(NamedTuple):
    objection: Callable[[Any, Inputs], Declined | None]
    # From the module, its arguments, the `Sampling` or None, and `reverse_step`, to the method's result.
    sample: Callable[[Any, Inputs, Any, Callable[..., Tensor]], Any]
    # The arguments of a trial run, from the call's with meta tensors, and any other number of steps and of atoms.
    probed: Callable[[Inputs, int | None, int | None], Inputs]
    terms: Callable[[Any], tuple[Terms, Kinks]]


def prove_loop(recipe: Recipe, loop: Loop, denoiser: str, module: Any, blanks: Inputs) -> Proof:
    """For a thread of its own."""
    reads, parts = Reads(needs_gradient=False), {"": vars(module)}
    try:
        with own_code("a trial run"), torch.no_grad():
            steps = _compare_runs(recipe, loop, denoiser, module, loop.probed(blanks, _FEW_STEPS, None), reads)
            values = [each for each in reads.guards(parts).read_values if state.is_plain(each)]
            facts = recipe.identity(), state.settings(module), values, described(blanks, with_shapes=False)
            if verdicts.recall(key := verdicts.key_of(reads.fingerprint(), steps, facts)) is None:
                _compare_runs(recipe, loop, denoiser, module, loop.probed(blanks, None, _FEW_ATOMS), None)
                verdicts.remember(key, True)
    except Unfit as unfit:
        return Proof(reads.guards(parts), Declined(str(unfit)))
    return Proof(reads.guards(parts), IN_FP32)


def described(value: Any, with_shapes: bool) -> Hashable:
    """A call's arguments, without their tensors' values and without labels in lists."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape if with_shapes else None
    if isinstance(value, dict):
        return tuple((name, described(each, with_shapes)) for name, each in value.items())
    return value if isinstance(value, bool | int | float | str | None) else type(value).__name__


def _compare_runs(recipe: Recipe, loop: Loop, denoiser: str, module: Any, given: Inputs, reads: Any) -> list[str]:
    """Returns the operations that the model's loop ran."""
    twin = twin_of(module, lambda each: each.detach().to("cpu", copy=True), recipe.outline.stand_ins, [denoiser])
    # The model asks a weight for its device.
    twin._modules[denoiser]._parameters["weight"] = torch.zeros(())
    (terms, kinks), entries = loop.terms(twin), _identities(given)
    own = _LoopWatch(terms, torch.device("cpu"), {denoiser: Tensor.clone}, is_own=True, reads=reads)
    ours = _LoopWatch(terms, own.device, own.called, is_own=False)

    def step(*tensors: Any, aligns: bool) -> Any:
        inputs = dict(zip(REVERSE_STEP.inputs, [*tensors[:-1], *(tensors[-1] or [None] * 3)], strict=True))
        return REVERSE_STEP.reference(inputs, REVERSE_STEP.check(inputs, None, aligns))["y"]

    with own.over(()):
        expected = call_own(twin, recipe.signature, given)
    with ours.over(()):
        actual = loop.sample(twin, given, None, step)
    for name, constants, _ in own.steps:
        if name in kinks and not all(any(math.isclose(a, b) for b in kinks[name]) for a in constants):
            raise Unfit(f"its loop runs {name} with {constants[0]}, which the formula has no use for")
    if own.events != ours.events:
        raise Unfit("its loop draws other random numbers than trinorm's")
    if own.conditions != ours.conditions or _identities(given) != entries:
        raise Unfit("its loop conditions the denoiser otherwise than trinorm's")
    values = [[torch.cat(watch.passed), *tensors_in(result)] for watch, result in ((own, expected), (ours, actual))]
    errors = (error(a.flatten(1), b.flatten(1)) for a, b in zip(*values, strict=True))
    if mapped(Tensor.size, expected) != mapped(Tensor.size, actual) or not all(e <= recipe.tolerance for e in errors):
        raise Unfit("its loop's coordinates differ from trinorm's")
    return [each.name for each in own.steps]


class _LoopWatch(Watch):
    """Its denoiser is a smooth function of the coordinates, the noise level and the atom."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conditions: set[Hashable] = set()

    def _operate(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """All the steps are some 50,000 operations, so it records their names and constants only."""
        if self.is_own and name not in QUERIES:
            self.terms.admit(name)
            values = [*args, *kwargs.values()]
            if any(each.is_meta for each in values if isinstance(each, Tensor)):
                raise Unfit("its loop uses a tensor that is the denoiser's")
            self.steps.append(Step(name, tuple(each for each in values if type(each) in (int, float))))
        return self._draw(name, function, args, kwargs) if name == "randn" else function(*args, **kwargs)

    def _stub(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, level = (each for each in kwargs.values() if isinstance(each, Tensor) and not each.is_meta)
        fixed = [(name, each) for name, each in kwargs.items() if not any(each is other for other in (x, level, None))]
        # The one number among them counts the samples.
        conditions = [(name, each == len(x) if type(each) is int else id(each)) for name, each in fixed]
        self.conditions.add(frozenset(conditions))
        self.passed.append(x + level[:, None, None])
        pattern = torch.arange(x[0].numel()).view_as(x[0]).square().sin()
        return x.tanh() / 2 + pattern * (2 + level.cos()[:, None, None])


def _identities(given: Inputs) -> list[Any]:
    return [[(name, id(each)) for name, each in value.items()] for value in given.values() if isinstance(value, dict)]
