"""`patch(verify=True)`: before a layer's first call, both sides run on copies of its arguments, and are judged.

The call itself then goes on as it would have, so the job's random numbers and results stay the same.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import is_intercepted, unadapted
from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.patch import state
from trinorm.patch.call import Declined
from trinorm.patch.exact import InFloat64, errors, limits
from trinorm.patch.layers.sampling import sampling, under_way
from trinorm.patch.proof.shapes import mapped, tensors_in
from trinorm.patch.proof.trace import call_own
from trinorm.patch.proof.twin import twin_of
from trinorm.patch.recipe import Recipe
from trinorm.patch.run import run
from trinorm.patch.summary import BEYOND_LIMIT, CHECKED, FINDINGS, NOT_CHECKED
from trinorm.runtime.arithmetic import autocast_on
from trinorm.runtime.internals import on_fresh_thread
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch.tracing import PLAIN_TYPES, is_capturing, is_traced, needs_reference

_FAILED = Declined("it was beyond its limit", needs_children=True)
_PART_FAILED = Declined("a part of it was beyond its limit", needs_children=True)


class Check:
    """Where one switched module stands."""

    def __init__(self, name: str) -> None:
        self.name, self.calls = name or "the model", 0
        self.declined: Declined | None = None
        self.users: list[Check] = []  # of the modules that compute this one without calling it
        self.unserved: set[Any] = set()  # the shapes of calls that it declines

    def __deepcopy__(self, memo: dict[int, Any]) -> "Check":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def install(switched: Mapping[str, nn.Module]) -> None:
    for name, module in switched.items():
        vars(module).setdefault(state.CHECK, Check(name))
    for module in switched.values():
        computed = {part.path for part in state.recipe_of(module).outline.parts}
        for path, part in state.descendants(module):
            if path in computed and state.CHECK in vars(part):
                vars(part)[state.CHECK].users.append(vars(module)[state.CHECK])


def run_verified(recipe: Recipe, module: Any, args: Any, kwargs: Any) -> Any:
    """In the place of `run`."""
    check = module.__dict__[state.CHECK]
    unserved = None if is_traced() else _check_if_due(module, args, kwargs)
    result = check.declined or run(recipe, module, args, kwargs)
    if unserved and type(result) is not Declined:
        state.calls_of(module)[NOT_CHECKED, unserved.reason] += 1
    return result


def _check_if_due(module: Any, args: Any, kwargs: Any) -> Declined | None:
    """A call that trinorm declines has nothing to check, so the next of other shapes takes its turn."""
    check, recipe = vars(module)[state.CHECK], state.recipe_of(module)
    if check.declined or check.calls + 1 not in recipe.checked_calls:
        check.calls += 1
        return None
    tensors = tensors_in((args, kwargs))
    if is_capturing() or needs_reference(tensors) or not all(type(each) in PLAIN_TYPES for each in tensors):
        return None
    if not tensors or (shapes := tuple(each.shape for each in tensors)) in check.unserved:
        return None
    check.calls += 1
    try:
        with torch.no_grad(), _uncounted(module), sampling() if under_way.sampling else contextlib.nullcontext():
            outcome = _compare(recipe, module, args, kwargs, tensors[0])
    except torch.OutOfMemoryError:
        outcome = NOT_CHECKED, "its check does not fit in memory"
    except Exception as error:
        raise_if_interruption(error)
        outcome = NOT_CHECKED, " ".join(f"its check raised {type(error).__name__}: {error}".split())[:200]
    if isinstance(outcome, Declined):
        check.calls -= 1
        check.unserved.add(shapes)
        return outcome
    state.calls_of(module)[outcome] += 1
    return None


def _compare(recipe: Recipe, module: Any, args: Any, kwargs: Any, first: Tensor) -> tuple[str, str] | Declined:
    check, device, autocast = vars(module)[state.CHECK], first.device, autocast_on(first)
    if any(is_intercepted(part, device) for part in list(module.modules())[1:]):
        return NOT_CHECKED, "a part of it is hooked, and would see the check's calls"
    copies = mapped(_copy, (args, kwargs))
    with _same_draws(device):
        if type(ours := run(recipe, module, *copies)) is Declined:
            return ours
    given = {**(recipe.signature.bind(args, kwargs) or {}), **{it.name: it.plain for it in recipe.signature.kernels}}

    def own_code(mode: Any, checks_parts: bool) -> tuple[Any, bool]:
        twin = _twin(recipe, module, checks_parts)
        with torch.no_grad(), _same_draws(device) as has_drawn, mode:
            return call_own(twin, recipe.signature, mapped(_copy, given)), has_drawn()

    # Autocast would keep a copy of each weight that it casts.
    as_called = functools.partial(torch.autocast, device.type, autocast, autocast is not None, cache_enabled=False)
    del ours
    own, has_drawn = on_fresh_thread(lambda: own_code(as_called(), True), device)
    if has_drawn and module.training:
        return NOT_CHECKED, "its dropout would differ in float64"
    # A second call replays what the first has prepared, as most of the job's calls will. A part may have failed since.
    if not all(map(torch.equal, tensors_in(copies), tensors_in((args, kwargs)))):
        copies = mapped(_copy, (args, kwargs))
    with _same_draws(device):
        if type(ours := check.declined or run(recipe, module, *copies)) is Declined:
            return ours
    del copies
    exact, _ = on_fresh_thread(lambda: own_code(InFloat64(), False), device)
    return _judged(check, module, ours, own, exact)


def _judged(check: Check, module: nn.Module, *results: Any) -> tuple[str, str]:
    where = check.name + f", call {check.calls}" * (len(state.recipe_of(module).checked_calls) > 1)
    precisions = {state.options_of(part).get("precision") for part in module.modules()}
    worst = 0.0, 0.0
    for ours, own, exact in zip(*map(tensors_in, results), strict=True):
        if ours.dtype not in FLOAT_DTYPES or not ours.numel():
            continue
        found = errors(ours, exact), errors(own, exact)
        for what, mine, models, limit in zip(("overall", "largest"), *found, limits(found[1], precisions), strict=True):
            if not mine <= limit:
                check.declined = _FAILED
                for user in check.users:
                    user.declined = user.declined or _PART_FAILED
                finding = f"{where}: its {what} error is {mine:.1e}, and the model's own {models:.1e}"
                # The program's filters could hide a warning, or make it end the job.
                message = f"trinorm gives a layer its own forward again. {finding}"
                warnings.showwarning(message, RuntimeWarning, "trinorm", 0, line="")
                return BEYOND_LIMIT, finding
        worst = max(worst, (found[0][0], found[1][0]))
    return CHECKED, f"{worst[0]:.1e} {worst[1]:.1e} {where}"


def _twin(recipe: Recipe, module: nn.Module, checks_parts: bool) -> Any:
    """With the module's own weights and adapters. Its switched parts get their real inputs from it alone."""
    twin = twin_of(module, lambda tensor: tensor, recipe.outline.stand_ins)
    for path, part in (("", module), *state.descendants(module)):
        if path and checks_parts and state.CHECK in vars(part):
            other, method = twin.get_submodule(path), state.recipe_of(part).signature.method
            vars(other)[method] = functools.partial(_checking, part, getattr(other, method))
    for path, part in (("", module), *state.descendants(module)):
        for name, child in part._modules.items():
            if child is not None and unadapted(child) is not child:
                twin.get_submodule(path)._modules[name] = twin_of(child, lambda tensor: tensor, {})
    return twin


def _checking(module: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not vars(module)[state.CHECK].calls:
        _check_if_due(module, args, kwargs)
    return own(*args, **kwargs)


def _copy(tensor: Tensor) -> Tensor:
    """Nothing can overwrite an expanded tensor, whose copy would be larger."""
    is_expanded = any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.clone() if tensor.is_floating_point() and not is_expanded else tensor


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether anything has been drawn."""
    now = functools.partial(torch.cuda.get_rng_state, device) if device.type == "cuda" else torch.get_rng_state
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        before = now()
        yield lambda: not torch.equal(now(), before)


@contextlib.contextmanager
def _uncounted(module: nn.Module) -> Iterator[None]:
    counts = [(calls, dict(calls)) for part in module.modules() if (calls := vars(part).get(state.CALLS)) is not None]
    try:
        yield
    finally:
        for calls, before in counts:
            findings = {key: count for key, count in calls.items() if key[0] in FINDINGS}
            calls.clear()
            calls.update(before | findings)
