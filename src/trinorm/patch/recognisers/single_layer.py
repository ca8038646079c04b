"""Attention with a pair bias, alone as in a trunk, or inside a whole layer of a diffusion transformer."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.ops.diffusion_transformer.api import diffusion_layer
from trinorm.ops.diffusion_transformer.weights import LAYER_NAMES, LayerWeights
from trinorm.ops.pair_bias_attention.api import pair_bias_attention
from trinorm.ops.pair_bias_attention.checks import shape_fault
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.patch import state
from trinorm.patch.layers import Source, gather
from trinorm.patch.outline import Outline
from trinorm.patch.probe import (
    Inputs,
    Probe,
    Unfit,
    as_list,
    by_reference,
    call,
    overall_error,
    own_code,
    require_dense_tensors,
)
from trinorm.patch.recipe import NOT_PLAIN, OTHER_RESULT, OTHER_SHAPES, Kind, Recipe, Recogniser, autocast_dtype
from trinorm.patch.recognisers.single_families import FAMILIES, Family, Widths
from trinorm.patch.signature import Signature
from trinorm.runtime.torch.tracing import PLAIN_TYPES

# Both sides round in fp32, and on a GPU, their products may be TF32's.
_TOLERANCES = {"cpu": 1e-3, "cuda": 1e-2}
_OBSERVED_TOLERANCE = 0.1
_KNOWN = frozenset((*LAYER_NAMES, "norm_weight", "norm_bias"))


@dataclass(frozen=True)
class SingleLayerRecipe(Recipe):
    options = ("precision",)

    family: Family
    heads: int
    eps: float
    widths: Widths
    sources: tuple[Source, ...]
    signature: Signature
    outline: Outline

    @property
    def description(self) -> str:
        return self.family.name

    def run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self.signature.bind(args, kwargs)
        if given is None:
            return "the call does not fit its signature"
        if objection := self.signature.objection(given):
            return objection
        x, tensors = given[self.family.inputs[0]], [each for each in given.items() if isinstance(each[1], Tensor)]
        if not isinstance(x, Tensor) or any(type(each) not in PLAIN_TYPES or each.is_nested for _, each in tensors):
            return NOT_PLAIN
        parts = self.outline.untouched_parts(module, x.device)
        gathered = parts if isinstance(parts, str) else gather(parts, self.sources)
        if isinstance(gathered, str):
            return gathered
        weights, dtypes = gathered
        if not _KNOWN.issuperset(weights):
            return "an adapter adds a bias where the kernels have none"
        forms = tuple([(name, tensor.dtype) for name, tensor in tensors])
        dtype = module._trinorm_manner((x.device, autocast_dtype(x), forms, *dtypes))
        if isinstance(dtype, str):
            return dtype
        inputs = self.family.arrange(module, given, weights)
        if inputs is None or not self._fits(inputs):
            return OTHER_SHAPES
        y = _operate(inputs, weights, heads=self.heads, eps=self.eps, **state.options_of(module))
        return self.family.finish(module, given, y if y.dtype == dtype else y.to(dtype))

    def observe(self, module: nn.Module, kind: Kind) -> torch.dtype | str:
        """The dtype of the module's result, if its products have the operation's."""
        device, autocast, forms, *weight_dtypes = kind
        probe, dtypes = Probe(device), dict(forms)
        twin, seen = probe.stand_in(module, None).eval(), set()
        drawn = self.family.draw(twin, probe, self.widths)[0]
        inputs = {name: v.to(dtypes.get(name, v.dtype)) if isinstance(v, Tensor) else v for name, v in drawn.items()}
        if not {*weight_dtypes, *(dtype for name, dtype in forms if name != "mask")} <= {*FLOAT_DTYPES, None}:
            return "an input or a weight is not a float of 16 bits or more"
        for source in self.sources:
            if (layer := twin.get_submodule(source.path)).weight.dim() == 2:  # type: ignore[operator]
                layer.register_forward_hook(lambda layer, args, y: seen.add(y.dtype))
        try:
            own, ours = as_list(call(twin, inputs))[0], as_list(self.define(twin, inputs))[0]
        except Unfit as unfit:
            return str(unfit)
        first = forms[0][1]
        products = first if autocast is None or first == torch.float64 else autocast
        return own.dtype if seen <= {products} and overall_error(own, ours) <= _OBSERVED_TOLERANCE else OTHER_RESULT

    def define(self, twin: nn.Module, inputs: Inputs) -> Any:
        """The result by the operation's reference."""
        given, gathered = {**self.signature.defaults, **inputs}, gather(dict(state.descendants(twin)), self.sources)
        with own_code(f"{self.family.name}"):
            weights = dict(gathered[0])  # type: ignore[arg-type]
            tensors: Any = self.family.arrange(twin, given, weights)

            def layer(x: Tensor) -> Tensor:
                return _operate({**tensors, "x": x}, weights, heads=self.heads, eps=self.eps)

            return self.family.finish(twin, given, by_reference(layer, tensors["x"]))

    def _fits(self, inputs: Inputs) -> bool:
        condition, pair = inputs.get("condition"), inputs["pair"]
        if pair is None or shape_fault(inputs):
            return False
        return (inputs["x"].shape[-1], 0 if condition is None else condition.shape[-1], pair.shape[-1]) == self.widths


def _operate(inputs: Inputs, weights: dict[str, Tensor], **options: Any) -> Tensor:
    x, pair, condition = inputs["x"], inputs["pair"], inputs.get("condition")
    mask, options["keys"] = inputs.get("mask"), inputs.get("keys")
    if condition is None:
        norm = {"norm_weight": weights.get("norm_weight"), "norm_bias": weights.get("norm_bias")}
        return pair_bias_attention(x, pair, AttentionWeights.among(weights), mask, **norm, **options)
    layer = LayerWeights.among(weights)
    return diffusion_layer(x, condition, pair, layer, mask, update_mask=inputs.get("update_mask"), **options)


def _families(module: nn.Module) -> list[Family]:
    """Those in whose places the module has weights."""
    return [family for family in FAMILIES if all(_has_weight(module, path) for path in family.roles)]


def _has_weight(module: Any, path: str) -> bool:
    for name in path.split("."):
        if (module := state.children(module).get(name)) is None:
            return False
    return module._parameters.get("weight") is not None


def _recognise(module: nn.Module, probe: Probe) -> SingleLayerRecipe:
    reasons = []
    for family in _families(module):
        try:
            return _proven(module, probe, family)
        except Unfit as unfit:
            reasons.append(unfit)
    raise reasons[0] if reasons else Unfit("its layers are not those of Boltz-2, OpenFold 3 or Protenix")


def _proven(module: nn.Module, probe: Probe, family: Family) -> SingleLayerRecipe:
    for path, part in state.descendants(module):
        require_dense_tensors(part, f"its child {path}'s")
    twin = probe.stand_in(module)
    parts, signature = dict(state.descendants(twin)), Signature.of(twin, len(family.inputs), family.switches)
    if signature.inputs != family.inputs:
        raise Unfit(f"its forward does not take the arguments of {family.name}")
    sources = tuple(
        Source(path, "weight", "bias" if "bias" in state.tensors(parts[path]) else None, tuple(roles.split()))
        for path, roles in family.roles.items()
    )
    with own_code(f"the sizes of {family.name}"):
        weights: Any = gather(parts, sources)[0]
        heads, eps = operator.attrgetter(family.heads)(twin), next(p.eps for p in parts.values() if hasattr(p, "eps"))
        condition = len(weights.get("attention_condition_weight", ()))
        pair = weights["pair_weight"].shape[1] if "pair_weight" in weights else heads
        widths = Widths(weights["query_weight"].shape[1], condition, pair)
        probes = family.draw(twin, probe, widths)
    if unknown := sorted(weights.keys() - _KNOWN):
        raise Unfit(f"it has a {unknown[0].replace('_', ' ')}, and the kernels have none")
    recipe = SingleLayerRecipe(family, heads, eps, widths, sources, signature, Outline.of(module))  # type: ignore[arg-type]
    for inputs in probes:
        probe.compare(twin, inputs, recipe.define, _TOLERANCES[probe.device.type], calls_children=True)
    return recipe


def _is_expected(module: nn.Module) -> bool:
    return type(module).__name__.endswith(
        ("AttentionPairBias", "DiffusionTransformerLayer", "DiffusionTransformerBlock")
    )


RECOGNISER = Recogniser(lambda module: bool(_families(module)), _is_expected, _recognise)
