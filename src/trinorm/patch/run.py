"""A call of a switched module: bind its arguments, check its guards, gather its weights, and compute."""

import contextvars
import functools
import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.patch import state
from trinorm.patch.call import (
    CHANGED,
    NOT_PLAIN,
    OTHER_ARGUMENTS,
    Call,
    Declined,
    Inputs,
    Unserved,
    kernel_obstacle,
    read_manner,
)
from trinorm.patch.proof.form import Blank, Form
from trinorm.patch.proof.guards import Guards, Proof
from trinorm.patch.proof.prove import Untimely, prove
from trinorm.patch.proof.shapes import order_of
from trinorm.patch.proof.twin import parts_of
from trinorm.patch.recipe import Recipe
from trinorm.patch.signature import Missing
from trinorm.patch.weights import gather
from trinorm.runtime.arithmetic import autocast_on
from trinorm.runtime.backend import backend_setting
from trinorm.runtime.internals import is_transformed, may_autocast, on_fresh_thread
from trinorm.runtime.torch.tracing import is_capturing, needs_reference

_TENSORS = (Tensor, nn.Parameter)
_FLAGS = (type(None), bool, int, float, str, torch.dtype)
_NO_GUARDS = Guards((), (), [], [])
_UNSETTLED = Guards((), (), [], [])  # of an answer that holds for one call only
_TRANSFORMED = Declined("it is under a transform or a tracer")
_MOST_FORMS, _MOST_PROOFS = 512, 16  # for a recipe, and for a form
# A size that the compiler leaves open is proved as each of these.
_OPEN_SIZES = (48, 2048)
_REFUSED = "refused: "


def run(recipe: Recipe, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], instead: Any = None) -> Any:
    """The call's result, or `Declined`. A call that is proved may go to `instead`, in the place of `compute`."""
    compiling = is_compiling()
    if (result := recipe.shortcut(module, args, kwargs, compiling)) is not None:
        return result
    if needs_reference() if compiling else is_transformed(args):
        return _TRANSFORMED
    signature = recipe.signature
    given = signature.bind(args, kwargs)
    if given is None:
        return OTHER_ARGUMENTS
    x: Any = None
    for value in given.values():
        if type(value) in _TENSORS:
            x = value
            break
    if x is None:
        return NOT_PLAIN

    checked: Any = recipe.outline.untouched_parts(module, x.device)
    if type(checked) is Declined:
        return checked
    gathered: Any = gather(checked[0], checked[1], recipe.sources)
    if type(gathered) is Declined:
        return gathered
    weights, dtypes = gathered
    needs_gradient = is_grad_enabled() and _needs_gradient(given, weights)
    if compiling:
        guards, manner = None, _manner_for_compiler(recipe, module, given, checked[0], dtypes, x, needs_gradient)
    else:
        guards, manner = _proof(recipe, module, given, checked[0], dtypes, x, needs_gradient)
    if type(manner) is Declined:
        return manner

    call = Call(module, given, weights, manner, needs_gradient)
    call.guards = guards
    try:
        if instead:
            return instead(call)
        result = recipe.compute(call)
    except Unserved as unserved:
        return Declined(str(unserved))
    if not compiling and type(result) is not Declined:
        module.__dict__[state.CALLS][call.outcome] += 1
    return result


def _needs_gradient(given: Inputs, weights: dict[str, dict[str, Tensor]]) -> bool:
    for group in (given, *weights.values()):
        for value in group.values():
            if type(value) in _TENSORS and value.requires_grad:
                return True
    return False


def _proof(
    recipe: Recipe, module: Any, given: Inputs, parts: Any, dtypes: list[Any], x: Tensor, needs_gradient: bool
) -> Any:
    # Small calls are bound by this function. All that it decides follows from this key and the guards.
    autocast, has_grad_mode = autocast_on(x) if may_autocast() else None, is_grad_enabled()
    key = [id(type(module)), backend_setting(), autocast, has_grad_mode, needs_gradient, *dtypes]
    for value in given.values():
        if (kind := type(value)) is Tensor or kind is nn.Parameter:
            if value.is_nested:
                return _NO_GUARDS, NOT_PLAIN
            key += value.shape, value.stride(), value.dtype, value.device, value.requires_grad, *value.__dict__
        else:
            key.append(value if kind in _FLAGS else kind)
    if recipe.signature.takes_any_keyword:
        key += given
    for proof in recipe.proofs.get(frozen := tuple(key), ()):
        if proof.guards.hold(parts):
            return proof

    arguments = {name: _without_values(value) for name, value in given.items()}
    tags = tuple(name for value in given.values() if type(value) in _TENSORS for name in vars(value))
    form = Form(arguments, x.device, autocast, has_grad_mode, needs_gradient, tags=tags)
    is_plain = all(value.layout is torch.strided for value in given.values() if type(value) in _TENSORS)
    declined = (_objection(given, dtypes) or recipe.objection(given, needs_gradient)) if is_plain else NOT_PLAIN
    proof = _proof_of(recipe, module, form, dtypes, declined, is_open=False)
    if proof.guards is not _UNSETTLED:
        _keep(recipe, frozen, proof)
    return proof


def _without_values(value: Any) -> Any:
    if type(value) in _TENSORS:
        order = order_of(value) if value.layout is torch.strided else ()
        return Blank(tuple(value.shape), order, value.dtype, value.requires_grad)
    return value if type(value) in _FLAGS else type(value)


def _objection(given: Inputs, dtypes: list[Any]) -> Declined | None:
    for value in given.values():
        if isinstance(value, Missing):
            return OTHER_ARGUMENTS
        if isinstance(value, Tensor) and type(value) not in _TENSORS:
            return NOT_PLAIN
        if isinstance(value, Tensor) and value.numel() == 0:
            return Declined("an input is empty")
    for dtype in dtypes:
        if dtype not in FLOAT_DTYPES:
            return Declined("a weight is not a float of 16 bits or more")
    return None


def _proof_of(recipe: Recipe, module: Any, form: Form, dtypes: Any, declined: Declined | None, is_open: bool) -> Proof:
    if declined or (obstacle := kernel_obstacle(form.device)):
        return Proof(_NO_GUARDS, declined or Declined(str(obstacle)))
    # Calls that differ only in their strides or chunk sizes share a proof.
    key, parts = (id(type(module)), repr(form.with_chunks(recipe.signature, 1)), *dtypes), parts_of(module)
    for proof in recipe.proofs.get(key, ()):
        if proof.guards.hold(parts):
            return proof
    if len(recipe.proofs.get(key, ())) >= _MOST_PROOFS:
        return Proof(_UNSETTLED, Declined("what its forward reads keeps changing"))
    capturing = is_capturing()
    try:
        # Kernels that have never run cannot be loaded inside a capture.
        if capturing and not recipe.proofs:
            raise Untimely
        method = type(recipe).own_proof or prove
        proving = functools.partial(method, recipe, module, form, lambda large: not (capturing or (large and is_open)))
        # A fresh thread has none of the caller's modes, hooks, profiler or signal handlers.
        device = torch.device("cpu") if capturing else form.device
        in_context = functools.partial(contextvars.copy_context().run, proving)
        proof = on_fresh_thread(in_context, device)
    except Untimely:
        when = "came inside a CUDA graph capture" if capturing else "has open sizes, on which its operations depend"
        return Proof(_UNSETTLED, Declined(f"its first call of this form {when}"))
    if not proof.guards.hold(parts):
        proof = Proof(_NO_GUARDS, Declined("its forward reads a mode of the calling thread"))
    _keep(recipe, key, proof)
    return proof


def _keep(recipe: Recipe, key: Hashable, proof: Proof) -> None:
    if len(recipe.proofs) >= _MOST_FORMS:
        recipe.proofs.clear()
    recipe.proofs.setdefault(key, []).append(proof)


# Under the compiler, the code below is traced, so that a change of what it reads compiles the model again.


def _manner_for_compiler(
    recipe: Recipe, module: Any, given: Inputs, parts: Any, dtypes: list[Any], x: Tensor, needs_gradient: bool
) -> Any:
    if declined := _objection(given, dtypes) or recipe.objection(given, needs_gradient):
        return declined
    for (path, name), value in recipe.settings.items():
        if name not in parts[path] or parts[path][name] != value:
            return CHANGED
    arguments = tuple([(name, *_as_constants(value, recipe.channels(name))) for name, value in given.items()])
    modes = (x.device, autocast_on(x), is_grad_enabled(), needs_gradient)
    text = module._trinorm_verdict(
        arguments, modes, tuple(dtypes), tuple([part["training"] for part in parts.values()])
    )
    return Declined(text) if text.startswith(_REFUSED) else read_manner(text)


def _as_constants(value: Any, channels: int) -> tuple[Any, ...]:
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    if isinstance(value, Tensor):
        sizes = enumerate(value.shape, channels - value.dim())
        shape = tuple([operator.index(size) if axis >= 0 or is_static(size) else None for axis, size in sizes])
        return "tensor", shape, value.dtype, value.requires_grad
    if type(value) is int:
        return "flag", operator.index(value)
    return ("flag", value) if value is None or isinstance(value, (bool, float, str, torch.dtype)) else ("object",)


def verdict_for_compiler(module: Any, arguments: Any, modes: Any, dtypes: Any, training: Any) -> str:
    """The compiler calls this for real instead of tracing it, and takes a string as a constant.

    It guards the arguments, and so each part's `training`.
    """
    recipe, verdict = state.recipe_of(module), None
    forms = list(_forms_with_open_sizes(arguments, modes))
    for form in forms:
        found = _proof_of(recipe, module, form, dtypes, None, is_open=len(forms) > 1).verdict
        if isinstance(found, Declined) or (verdict and found != verdict):
            return _REFUSED + str(found)
        verdict = found
    assert verdict is not None
    return verdict.as_text()


def _forms_with_open_sizes(arguments: Any, modes: Any) -> Iterator[Form]:
    is_open = any(kind == "tensor" and None in facts[0] for _, kind, *facts in arguments)
    for size in _OPEN_SIZES[: 1 + is_open]:
        described: dict[str, Any] = {}
        for name, kind, *facts in arguments:
            if kind == "tensor":
                shape = tuple(size if each is None else each for each in facts[0])
                described[name] = Blank(shape, tuple(range(len(shape))), *facts[1:])
            else:
                described[name] = facts[0] if kind == "flag" else object
        yield Form(described, *modes)
