"""Runs a module's own code and trinorm's on the same random inputs and weights, and compares all that they do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch.call import Call, CallByReference, Declined, Inputs, Manner, Unserved
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.outcome import Outcome, error
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.shapes import blank, mapped, order_of, tensors_in
from trinorm.patch.proof.trace import call_own, twin_in, weights_of
from trinorm.patch.proof.twin import parts_of
from trinorm.patch.proof.unfit import Unfit, own_code
from trinorm.patch.proof.watch import Watch
from trinorm.patch.recipe import Recipe
from trinorm.patch.weights import gather

# Several chunks at a probe's length, to show that they change no value.
_SMALL_CHUNK = 3


class Bench:
    """A stand-in with random weights for calls of one form. With `dtype`, every float has that one."""

    def __init__(
        self, recipe: Recipe, module: nn.Module, form: Form, dtype: torch.dtype | None, weight_scale: float = 1
    ) -> None:
        self.recipe, self.form, self.dtype = recipe, form, dtype
        probe = Probe(form.device)
        draw = recipe.weights(lambda shape, dtype: (probe.weight(shape) * weight_scale).to(dtype))

        def values(tensor: Tensor) -> Tensor:
            drawn = draw(tensor.shape, self._dtype_of(tensor.dtype))
            return drawn.requires_grad_(form.needs_gradient and drawn.is_floating_point())

        self.twin = twin_in(form, recipe, module, values, _SMALL_CHUNK if dtype else None)

    def own(self, layers: dict[str, tuple[Tensor, Tensor]] | None = None) -> Outcome:
        weights = list(weights_of(self.recipe, self.twin))
        versions = [weight._version for weight in weights]
        outcome = self._run(lambda given: call_own(self.twin, self.recipe.signature, given), True, layers)
        if versions != [weight._version for weight in weights]:
            raise Unfit("its forward changes the module's state")
        return outcome

    def ours(self, manner: Manner, kind: type[Call] = CallByReference) -> Outcome:
        return self._run(lambda given: compute(self.recipe, self.twin, given, manner, kind), False)

    def inputs(self, dtype: torch.dtype | None = None) -> Inputs:
        """The same values each time."""
        probe, tensors = Probe(self.form.device, 1), {}
        for name, each in self.form.blanks.items():
            tensor = blank(each.shape, each.order, dtype or self._dtype_of(each.dtype), self.form.device)
            tensors[name] = tensor.copy_(self.recipe.draw(probe, name, each))
        return self.recipe.probed(self.twin, {**self.form.arguments, **tensors})

    def _dtype_of(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype if self.dtype and dtype.is_floating_point else dtype

    def _run(self, function: Callable[[Inputs], Any], is_own: bool, layers: Any = None) -> Outcome:
        form, given = self.form, dict(self.inputs())
        wanted = [name for name, each in form.blanks.items() if each.requires_grad and form.needs_gradient]
        leaves = [given[name].requires_grad_() for name in wanted]
        given |= {name: given[name].clone() for name in wanted}
        watch = Watch(self.recipe.terms(self.twin, given), form.device, self.recipe.called(given), is_own=is_own)
        watch.needs_gradient, watch.layers = form.needs_gradient, layers
        weights = list(weights_of(self.recipe, self.twin))
        with own_code(f"a probe of shape {next(iter(form.blanks.values())).shape}"):
            with form.modes(), watch.over([*tensors_in(given), *weights]):
                result = function(given)
            outputs = [*tensors_in(result), *tensors_in(given), *watch.passed]
            gradients = _gradients(outputs, [*leaves, *watch.returned], weights) if form.needs_gradient else []
        return Outcome(result, given, watch, [each.detach() for each in outputs], gradients)


def compute(recipe: Recipe, twin: Any, given: Inputs, manner: Manner, kind: type[Call] = CallByReference) -> Any:
    gathered = gather(parts_of(twin), {}, recipe.sources)
    if isinstance(gathered, Declined):
        raise Unfit(gathered.reason)
    try:
        result = recipe.compute(kind(twin, given, gathered[0], manner, torch.is_grad_enabled()))
    except Unserved as unserved:
        raise Unfit(str(unserved)) from unserved
    if isinstance(result, Declined):
        raise Unfit(result.reason)
    return result


def compare_exactly(recipe: Recipe, module: nn.Module, form: Form) -> Manner:
    """In fp32 on the CPU, row by row, against trinorm's result in float64."""
    form = form._replace(device=torch.device("cpu"), autocast=None).with_chunks(recipe.signature, _SMALL_CHUNK)
    for scale in recipe.weight_scales:
        narrow, wide = (Bench(recipe, module, form, dtype, scale) for dtype in (torch.float32, torch.float64))
        own = narrow.own()

        def check(manner: Manner, narrow: Bench = narrow, wide: Bench = wide, own: Outcome = own) -> None:
            rounded = narrow.ours(manner)
            _compare_conduct(recipe, own, rounded)
            exact = wide.ours(manner._replace(dtype=torch.float64))
            for what, values in _values(own, exact, rounded):
                # Measuring the rounding allows for reduced precision, and for gradients that cancel.
                if not all(
                    error(mine, true) <= max(recipe.tolerance, 8 * error(ours, true)) for mine, true, ours in values
                ):
                    raise Unfit(f"its {what} from trinorm's")

        manner = _first_manner(recipe, own, check)
    return manner


def compare_as_called(recipe: Recipe, module: nn.Module, form: Form, is_small: bool) -> Manner:
    """On the call's device, in its dtypes. A small call was compared exactly, and a large one takes the kernels."""
    form = form._replace(needs_gradient=form.needs_gradient and not is_small)
    bench, first = Bench(recipe, module, form, None), next(iter(form.blanks.values())).dtype
    products = form.autocast if form.autocast and first != torch.float64 else first
    try:
        own = bench.own()
    except Unfit as unfit:
        # Boltz in plain bf16 runs only on its kernels, so there is no dtype to keep.
        if unfit.__cause__ and is_small and recipe.signature.kernels and recipe.covers_children:
            return Manner(products)
        raise
    if not recipe.has_products_in(products, own):
        raise Unfit("its products have another dtype than trinorm's would")

    def check(manner: Manner) -> None:
        ours = bench.ours(manner, CallByReference if is_small else Call)
        _compare_conduct(recipe, own, ours)
        dtypes = [products, *(each.dtype for each in (*own.outputs, *weights_of(recipe, bench.twin)))]
        narrowest = max((each for each in dtypes if each.is_floating_point), key=lambda each: torch.finfo(each).eps)
        for what, values in _values(own, ours):
            if not all(recipe.agrees(mine, other, narrowest) for mine, other in values):
                raise Unfit(f"its {what} from trinorm's with these dtypes, shapes and flags")

    return _first_manner(recipe, own, check)


def _first_manner(recipe: Recipe, own: Outcome, check: Callable[[Manner], None]) -> Manner:
    failures = []
    if not tensors_in(own.result):
        raise Unfit("it returns no tensor")
    for manner in recipe.manners(own):
        try:
            check(manner)
            return manner
        except Unfit as unfit:
            failures.append(unfit)
    raise failures[0]


def _values(*outcomes: Outcome) -> list[tuple[str, Any]]:
    return [
        ("output differs", zip(*(each.outputs for each in outcomes), strict=True)),
        ("gradients differ", zip(*(each.gradients for each in outcomes), strict=True)),
    ]


def _compare_conduct(recipe: Recipe, own: Outcome, ours: Outcome) -> None:
    """Everything but the values."""
    own.watch.terms.check(own.watch.steps, ours.watch.steps)
    if own.watch.events != ours.watch.events:
        raise Unfit("it draws other random numbers than trinorm's, or calls its children otherwise")

    def described(outcome: Outcome) -> Any:
        return mapped(lambda y: (y.shape, y.dtype, recipe.keeps_order and order_of(y)), outcome.result)

    if described(own) != described(ours) or [y.shape for y in own.outputs] != [y.shape for y in ours.outputs]:
        raise Unfit("its result has another structure, shape, dtype or order in memory than trinorm's")


def _gradients(outputs: list[Tensor], inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    weights, probe = [each for each in weights if each.requires_grad], Probe(outputs[0].device, 2)
    terms = [(y * probe.normal(y.shape)).sum() for y in outputs]
    loss = torch.stack([term.double() for term in terms]).sum()
    gradients = torch.autograd.grad(loss, [*inputs, *weights], materialize_grads=True)
    # As one row, because some, such as that of a bias before a softmax, are nothing but rounding.
    joined = [torch.cat([each.flatten() for each in gradients[len(inputs) :]])] if weights else []
    return [*gradients[: len(inputs)], *joined]
