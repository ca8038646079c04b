"""Attention with a pair bias, alone as in a trunk, or inside a whole layer of a diffusion transformer."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from trinorm.nn.children import unadapted
from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.ops.diffusion_transformer.api import diffusion_layer
from trinorm.ops.diffusion_transformer.weights import LAYER_NAMES, LayerWeights
from trinorm.ops.pair_bias_attention.api import pair_bias_attention
from trinorm.ops.pair_bias_attention.checks import shape_fault
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, OTHER_SHAPES, Call, Declined, Inputs
from trinorm.patch.proof.form import Blank
from trinorm.patch.proof.terms import ATTENTION, Terms
from trinorm.patch.proof.unfit import Unfit, own_code
from trinorm.patch.proof.watch import Called
from trinorm.patch.recipe import Examiner, Recipe, Recogniser, Shapes
from trinorm.patch.weights import Source

_KNOWN = frozenset((*LAYER_NAMES, "norm_weight", "norm_bias"))
Length = Callable[[int], int]


class Widths(NamedTuple):
    x: int
    condition: int
    pair: int


def with_tokens(arguments: Inputs, length: Length) -> Shapes:
    """The shapes for another number of tokens."""
    blanks = {name: each for name, each in arguments.items() if isinstance(each, Blank)}
    tokens, shapes = next(iter(blanks.values())).shape[-2], {}
    for name, (shape, *_) in blanks.items():
        axes = (-1,) if "mask" in name else (-3, -2) if name in ("z", "bias") else (-2,)
        if name == "z" and arguments.get("enable_efficient_fusion"):
            axes = (-2, -1)
        shapes[name] = tuple(
            length(size) if axis in axes and size == tokens else size for axis, size in enumerate(shape, -len(shape))
        )
    return shapes


def with_windows(arguments: Inputs, length: Length) -> Shapes:
    """The shapes for another number of windows of atoms, of which the last is as full as it was."""
    blanks = {name: each for name, each in arguments.items() if isinstance(each, Blank)}
    *leading, windows, queries, keys, width = blanks.pop("z").shape
    fewer, shapes = (windows - length(windows)) * queries, {}
    for name, (shape, *_) in blanks.items():
        atoms = len(shape) - (1 if "mask" in name else 2)
        shapes[name] = tuple(size - fewer * (axis == atoms) for axis, size in enumerate(shape))
    return {**shapes, "z": (*leading, length(windows), queries, keys, width)}


class SingleLayer(NamedTuple):
    """Where one model keeps such a layer's weights, and how its calls become the operation's inputs."""

    name: str
    inputs: tuple[str, ...]  # the forward's first arguments
    # Each part's path, with the roles of equal blocks of its rows.
    roles: Mapping[str, str]
    heads: str  # the path of their number
    # From the module, its arguments and its weights by role, to the operation's other inputs. None if it cannot serve.
    arrange: Callable[[Any, Inputs, dict[str, Tensor]], dict[str, Any] | None]
    sample: Callable[[Any, Widths], dict[str, Any]]
    # From the module, its arguments and the operation's result, to the forward's.
    finish: Callable[[Any, Inputs, Tensor], Any] = lambda module, given, y: y
    resized: Callable[[Inputs, Length], Shapes] = with_tokens
    probed: Callable[[Inputs], Inputs] = lambda given: given
    called: tuple[str, ...] = ()  # the children that `finish` calls
    key_parts: tuple[str, ...] = ()  # those whose weights `arrange` uses, by running them
    operations: tuple[str, ...] = ()  # beside those of attention and SwiGLU
    shared: tuple[str, ...] = ()  # see `Terms`
    objection: Callable[[Inputs, Tensor, Any], Declined | None] = lambda given, x, precision: None

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            return all(_has_weight(module, path) for path in self.roles)

        return Recogniser(is_shaped_like, is_shaped_like, lambda module, judge: _candidates(self, module, judge))


@dataclass(frozen=True, kw_only=True)
class SingleLayerRecipe(Recipe):
    options = ("precision",)
    tolerance = 1e-3

    layer: SingleLayer
    heads: int
    head_width: int
    eps: float
    widths: Widths
    sample: dict[str, Any]
    key_tensors: list[tuple[str, str]]

    @property
    def description(self) -> str:
        return self.layer.name

    def claim(self) -> Any:
        return self.layer.name, self.layer.inputs, self.heads, self.eps

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        x = given[self.layer.inputs[0]]
        if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES or x.dim() < 2:
            return NOT_PLAIN
        mask = given.get("mask")
        return Declined("its mask needs a gradient") if isinstance(mask, Tensor) and mask.requires_grad else None

    def compute(self, call: Call) -> Any:
        module, given, weights, options = call.module, call.given, call.weights[""], state.options_of(call.module)
        if not _KNOWN.issuperset(weights):
            return Declined("an adapter adds a bias where the kernels have none", needs_children=True)
        if declined := self.layer.objection(given, given[self.layer.inputs[0]], options.get("precision")):
            return declined
        inputs = self.layer.arrange(module, given, weights)
        if inputs is None or not self._fits(inputs):
            return OTHER_SHAPES
        x, pair, condition, mask = inputs["x"], inputs["pair"], inputs.get("condition"), inputs.get("mask")
        keywords = {"keys": inputs.get("keys"), "heads": self.heads, "eps": self.eps, **options}
        if condition is None:
            keywords["norm_weight"], keywords["norm_bias"] = weights.get("norm_weight"), weights.get("norm_bias")
            y = call.launch(pair_bias_attention, x, pair, AttentionWeights.among(weights), mask, **keywords)
        else:
            layer, update_mask = LayerWeights.among(weights), inputs.get("update_mask")
            y = call.launch(diffusion_layer, x, condition, pair, layer, mask, update_mask=update_mask, **keywords)
        return self.layer.finish(module, given, y if y.dtype == call.manner.dtype else y.to(call.manner.dtype))

    def terms(self, twin: Any, given: Inputs) -> Terms:
        constants = (self.eps, self.head_width**0.5, *self.widths)
        return Terms(ATTENTION | {*self.layer.operations}, constants, True, shared=frozenset(self.layer.shared))

    def called(self, given: Inputs) -> Called:
        return dict.fromkeys(self.layer.called, lambda x: x)

    def tensors_used(self) -> list[tuple[str, str]]:
        return [*super().tensors_used(), *self.key_tensors]

    def samples(self) -> Iterator[Inputs]:
        yield self.sample

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        return self.layer.probed(super().probed(twin, given))

    def resized(self, arguments: Inputs, length: Length) -> Shapes:
        with own_code("these shapes"):
            return self.layer.resized(arguments, length)

    def _fits(self, inputs: Inputs) -> bool:
        condition, pair = inputs.get("condition"), inputs["pair"]
        if pair is None or shape_fault(inputs):
            return False
        return (inputs["x"].shape[-1], 0 if condition is None else condition.shape[-1], pair.shape[-1]) == self.widths


def under(parent: str, roles: Mapping[str, str]) -> dict[str, str]:
    return {f"{parent}.{path}": role for path, role in roles.items()}


def adaptive(parent: str, half: str, *paths: str) -> dict[str, str]:
    """The roles of an adaptive norm's own norm, scale and shift."""
    return under(parent, dict(zip(paths, (f"{half}_condition", f"{half}_scale", f"{half}_shift"), strict=True)))


def in_windows(rows: Tensor, length: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, -rows.shape[-2] % length)).unflatten(-2, (-1, length))


def out_of_windows(given: Inputs, y: Tensor) -> Tensor:
    return y.flatten(-3, -2)[..., : given["a"].shape[-2], :]


def _has_weight(module: Any, path: str) -> bool:
    for name in path.split("."):
        if (module := module._modules.get(name)) is None:
            return False
    return unadapted(module)._parameters.get("weight") is not None


def _candidates(layer: SingleLayer, module: nn.Module, judge: Examiner) -> Iterator[SingleLayerRecipe]:
    outline, signature = judge.outline(module, layer.called), judge.signature(module, len(layer.inputs))
    if signature.positional[: len(layer.inputs)] != layer.inputs:
        return
    parts: dict[str, Any] = dict(state.descendants(module))
    sources = tuple(
        Source(path, "weight", "bias" if "bias" in state.tensors(parts[path]) else None, tuple(roles.split()))
        for path, roles in layer.roles.items()
    )
    names = {f"{role}_{kind}" for each in sources for role in each.roles for kind in each[1:3] if kind}
    if unknown := sorted(names - _KNOWN):
        raise Unfit(f"it has a {unknown[0].replace('_', ' ')}, and the kernels have none")
    shapes = {each.roles[0]: parts[each.path].weight.shape for each in sources}
    with own_code(f"the sizes of {layer.name}"):
        heads, eps = operator.attrgetter(layer.heads)(module), next(p.eps for p in parts.values() if hasattr(p, "eps"))
        inner, width = shapes["query"]
        widths = Widths(width, shapes.get("attention_condition", (0,))[0], shapes.get("pair", (0, heads))[1])
        sample = layer.sample(module, widths)
    yield SingleLayerRecipe(
        signature=signature,
        outline=outline,
        sources={"": sources},
        layer=layer,
        heads=heads,
        head_width=inner // heads,
        eps=eps,
        widths=widths,
        sample=sample,
        key_tensors=[
            (path, name) for path in parts if path.startswith(layer.key_parts) for name in state.tensors(parts[path])
        ],
    )
