"""LayerNorm and RMSNorm over the trailing dimensions."""

import inspect
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn

from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.ops.norm.api import layer_norm, rms_norm
from trinorm.ops.norm.small_calls import HAS_RMS_KERNEL, TOO_SMALL, is_small
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, OTHER_SHAPES, Call, Declined, Inputs, Manner
from trinorm.patch.proof.compare import Bench, compute
from trinorm.patch.proof.form import Blank, Form, dense
from trinorm.patch.proof.outcome import Outcome, error
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.prove import searched
from trinorm.patch.proof.shapes import order_of
from trinorm.patch.proof.terms import NORMS, Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.summary import RAN_FUSED, RAN_ON_TORCH
from trinorm.patch.weights import Source
from trinorm.runtime.arithmetic import autocast_dtype
from trinorm.runtime.attempt import attempt
from trinorm.runtime.internals import may_autocast

Found = TypeVar("Found", bound="NormRecipe")

_COMPILED = Declined("the compiler fuses its code with the residual sum and the casts around it")
_SMALL = Declined(TOO_SMALL)
_FUSED = RAN_FUSED, ""
_MOST_LAUNCHES = 256
OTHER_ORDER = "its result keeps an order in memory that the kernels do not write"
# Channels-first and grouped norms agree with the formula at some ranks only.
_LEADING_SHAPES = ((4, 6), (2, 3, 4))
# For a module that has neither a weight nor a width. No grouping of channels leaves both whole.
_FREE_WIDTHS = (40, 96)
# For a module that has its epsilon in its code.
_USUAL_EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)


@dataclass(frozen=True, kw_only=True)
class NormRecipe(Recipe):
    """A manner's details are whether epsilon is that of the input's dtype, and then the result's order in memory."""

    keeps_order = True
    # Unbiased variance, the nearest look-alike, is off by 1 / (2 * width).
    tolerance = 1e-5

    shape: tuple[int, ...] | None  # None for the last dimension, whatever its width
    center: bool = False
    weight_offset: float = 0.0
    eps: float | None = None  # None where it follows the dtype
    torch_width: int = 0  # of the rows, if the module runs torch's fused kernel
    launches: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def description(self) -> str:
        return ("layer_norm" if self.center else "rms_norm") + (", 1 + weight" if self.weight_offset else "")

    def claim(self) -> Any:
        return self.shape, self.center, self.weight_offset, self.eps

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        """Repeats a launch whose form was proved. The usual steps would take longer than a small norm's kernel."""
        if is_compiling:
            return _COMPILED
        if len(args) != 1 or kwargs or type(x := args[0]) is not Tensor or x.is_nested:
            return None
        held = module.__dict__
        parameters = held["_parameters"]
        if self.torch_width and is_small(x, parameters.get("weight"), self.torch_width):
            return _SMALL
        known = self.launches.get(_form_key(module, x, parameters))
        if known is None or held["_modules"] or not known[0].hold({"": held}):
            return None
        _, operation, shape, weight, bias, eps, offset, dtype = known
        if bias is None:
            y, why_not = attempt(
                operation, x, shape, parameters[weight], eps=eps, weight_offset=offset, out_dtype=dtype
            )
        else:
            vectors = parameters[weight], parameters[bias]
            y, why_not = attempt(operation, x, shape, *vectors, eps, weight_offset=offset, out_dtype=dtype)
        if y is not None:
            held[state.CALLS][_FUSED if why_not is None else (RAN_ON_TORCH, why_not)] += 1
        return y

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        x = given[self.signature.inputs[0]]
        if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
            return NOT_PLAIN
        shape = self.shape or x.shape[-1:]
        return OTHER_SHAPES if not shape or x.shape[-len(shape) :] != shape else None

    def compute(self, call: Call) -> Tensor:
        x, weights = call.given[self.signature.inputs[0]], call.weights[""]
        out_dtype, (follows_dtype, *order) = call.manner
        eps = torch.finfo(x.dtype if follows_dtype else torch.float32).eps if self.eps is None else self.eps
        shape, weight, offset = self.shape or x.shape[-1:], weights.get("norm_weight"), self.weight_offset
        (source,), parameters = self.sources[""], call.module._parameters
        if call.guards and not order and source.weight in parameters and source.bias in (None, *parameters):
            if len(self.launches) >= _MOST_LAUNCHES:
                self.launches.clear()
            launch = (layer_norm if self.center else rms_norm, shape, *source[1:3], eps, offset, out_dtype)
            self.launches[_form_key(call.module, x, parameters)] = call.guards, *launch
        # Element-wise code keeps its input's order in memory, and its callers may `view` the result.
        rows = x.permute(order) if order else x
        if self.center:
            bias = weights.get("norm_bias")
            y = call.launch(layer_norm, rows, shape, weight, bias, eps, weight_offset=offset, out_dtype=out_dtype)
        else:
            y = call.launch(rms_norm, rows, shape, weight, eps, weight_offset=offset, out_dtype=out_dtype)
        return y.movedim(list(range(x.dim())), order) if order else y

    def terms(self, twin: Any, given: Inputs) -> Terms:
        width = math.prod(self.shape or given[self.signature.inputs[0]].shape[-1:])
        return Terms(NORMS, (self.eps or 0, width, width**0.5))

    def samples(self) -> Iterator[Inputs]:
        rows = [self.shape] * 2 if self.shape else [(width,) for width in _FREE_WIDTHS]
        for leading, shape in zip(_LEADING_SHAPES, rows, strict=True):
            yield {self.signature.inputs[0]: dense(*leading, *shape)}

    def channels(self, name: str) -> int:
        return len(self.shape or (1,))

    def draw(self, probe: Probe, name: str, blank: Blank) -> Tensor:
        return probe.rows(blank.shape, (-4, 0.5) if blank.dtype == torch.float16 else (-7, 3), self.channels(name))

    def manners(self, own: Outcome) -> Iterable[Manner]:
        y = one_tensor(own)
        order, channels = () if y.is_contiguous() else order_of(y), self.channels("")
        if order and order[-channels:] != tuple(range(y.dim() - channels, y.dim())):
            raise Unfit(OTHER_ORDER)
        return [Manner(y.dtype, (follows_dtype, *order)) for follows_dtype in (0, 1)[: 1 + (self.eps is None)]]

    def agrees(self, own: Tensor, ours: Tensor, narrowest: torch.dtype) -> bool:
        # A gradient, which only a large call compares here, is joined from tensors of every scale.
        is_close = error(own, ours) <= max(self.tolerance, 3 * torch.finfo(narrowest).eps)
        return is_close or (own.numel() > 1 << 21 and super().agrees(own, ours, narrowest))


def _form_key(module: nn.Module, x: Tensor, parameters: dict[str, Any]) -> Hashable:
    key: Any = (
        id(type(module)),
        x.shape,
        x.stride(),
        x.dtype,
        x.device,
        may_autocast() and autocast_dtype(x),
        *x.__dict__,
    )
    for each in parameters.values():
        key += (type(each), each.dtype) if each is not None else (None,)
    if is_grad_enabled():
        key += tuple([each is not None and each.requires_grad for each in (x, *parameters.values())])
    return key


def one_tensor(own: Outcome) -> Tensor:
    if not isinstance(own.result, Tensor):
        raise Unfit("it does not return one tensor")
    return own.result


def _is_expected(module: nn.Module) -> bool:
    if module._modules:
        return False
    has_epsilon = any(re.search("(^|_)eps", name) for name in state.settings(module))
    return has_epsilon or re.search("Norm(?![a-z])", type(module).__name__) is not None


def _is_shaped_like(module: nn.Module) -> bool:
    held = state.tensors(module).values()
    return not module._modules and len(held) in (1, 2) and all(tensor.dim() == 1 for tensor in held)


def argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def vector_source(module: nn.Module) -> Source:
    """Its tensors in either role. Raises `Unfit` unless they can be a weight and a bias."""
    held = state.tensors(module)
    if any(nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() for tensor in held.values()):
        raise Unfit("it holds a tensor that is not a float, or has no size yet")
    if len(held) > 2 or len({tensor.shape for tensor in held.values()}) > 1:
        raise Unfit(f"it holds more than a weight and a bias: {', '.join(held)}")
    if any(tensor.dim() == 0 or not _could_be_width(tensor.numel()) for tensor in held.values()):
        raise Unfit("its weight is a scalar, empty, or too large to probe")
    return Source("", *[*held, None, None][:2], ("norm",))  # type: ignore[call-arg, arg-type]


def _candidates(module: nn.Module, judge: Examiner) -> Iterator[NormRecipe]:
    if len(arguments := argument_names(module)) != 1 or not (signature := judge.signature(module, 1)).inputs:
        raise Unfit(f"its forward takes ({', '.join(arguments)}), not one input")
    common = {"signature": signature, "outline": judge.outline(module), "sources": {"": (vector_source(module),)}}
    failures = []
    for shape in _shapes(module):
        try:
            unknown = NormRecipe(shape=shape, **common)  # type: ignore[arg-type]
            yield search(unknown, module, [{}], "computes neither LayerNorm nor RMSNorm over the trailing dimensions")
        except Unfit as unfit:
            failures.append(unfit)
    if failures:
        raise failures[-1]


def search(unknown: Found, module: nn.Module, variants: list[dict[str, Any]], failure: str) -> Found:
    """The recipe that gives the module's result, with one of these sets of further fields."""
    form, (source,) = Form.sample(unknown.signature, next(unknown.samples())), unknown.sources[""]
    stated = [
        value
        for name, value in state.settings(module).items()
        if (type(value) in (int, float) and 0 <= value < 1) or (value is None and "eps" in name)
    ]

    def recipe_of(found: Any) -> Found:
        weight, bias, fields = found
        return replace(unknown, sources={"": (source._replace(weight=weight, bias=bias),)}, **fields)

    def first_fitting() -> Any:
        bench = Bench(unknown, module, form, torch.float32)
        own = bench.own()
        y, given = one_tensor(own).double(), bench.inputs(torch.float64)
        kernels = ("layer_norm", "rms_norm")[: 1 + HAS_RMS_KERNEL]
        runs_kernel = len(variants) == 1 and any(step.name in kernels for step in own.watch.steps)
        width = math.prod(unknown.shape or _FREE_WIDTHS[-1:]) if runs_kernel else 0
        for eps, center, (weight, bias), offset, variant in itertools.product(
            [*stated, *_USUAL_EPSILONS], (True, False), itertools.permutations(source[1:3]), (0.0, 1.0), variants
        ):
            if (center or bias is None) and (weight is not None or not offset):
                fields = {"eps": eps if eps is None else float(eps), "center": center, "weight_offset": offset}
                found = weight, bias, {**fields, **variant, "torch_width": width}
                if error(y, compute(recipe_of(found), bench.twin, given, Manner(y.dtype, (0,)))) <= unknown.tolerance:
                    return found
        raise Unfit(f"it {failure}")

    return recipe_of(searched(unknown, module, form, first_fitting, stated, variants))


def _shapes(module: nn.Module) -> list[tuple[int, ...] | None]:
    if held := state.tensors(module):
        return [tuple(next(iter(held.values())).shape)]
    stated = [value if isinstance(value, tuple) else (value,) for value in state.settings(module).values()]
    return [None, *(tuple(sizes) for sizes in stated if sizes and all(_could_be_width(size) for size in sizes))]


def _could_be_width(value: Any) -> bool:
    return type(value) is int and 0 < value <= 1 << 20


RECOGNISER = Recogniser(_is_shaped_like, _is_expected, _candidates)
