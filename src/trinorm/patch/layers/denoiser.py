"""The network that a sampler calls in each step. While a sampler runs, it is prepared once and then only launched."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trinorm.ops.denoiser.api import prepare_denoiser
from trinorm.ops.denoiser.weights import GROUPS, JOINT_NAMES, TRANSFORMERS
from trinorm.patch import state
from trinorm.patch.call import CHANGED, Call, Declined, Inputs
from trinorm.patch.layers.origin import Origin
from trinorm.patch.layers.sampling import TOO_LARGE, Prepared, Sampling, under_way
from trinorm.patch.layers.single_layer import Length
from trinorm.patch.proof.form import Blank
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.shapes import tensors_in
from trinorm.patch.proof.terms import ATTENTION, Terms
from trinorm.patch.proof.twin import parts_of
from trinorm.patch.proof.unfit import Unfit, own_code
from trinorm.patch.recipe import Examiner, Recipe, Recogniser, Shapes
from trinorm.patch.weights import Source
from trinorm.runtime.arithmetic import autocast_on, product_flags
from trinorm.runtime.backend import backend_setting
from trinorm.runtime.internals import is_transformed

_FIXED = "fixed"  # the group of the weights that only the model's own parts use
_OUTSIDE = Declined("it is not called by a sampler, so its layers run singly")
_TRAINING = Declined("it needs a gradient, so its layers run singly")
_MOST_PREPARATIONS = 4
_POOL_ROWS = 512
_KINDS = ("weight", "bias")


class Features(tuple[Any, ...]):
    """A proof's stand-in for a dictionary, whose other entries the model's code must not even ask for."""

    _entries: Inputs

    def __new__(cls, entries: Inputs, **more: Any) -> "Features":
        self = super().__new__(cls, (*entries.values(), *more.values()))
        self._entries = {**entries, **more}
        return self

    def __getitem__(self, name: Any) -> Any:
        if name not in self._entries:
            raise Unfit(f"its forward reads {name!r}, which the formula has no use for")
        return self._entries[name]

    def __contains__(self, name: Any) -> bool:
        return self[name] is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


class Denoiser(NamedTuple):
    """Where one model keeps its denoiser's weights, and how its calls become the operation's inputs."""

    name: str  # the model's
    inputs: tuple[str, ...]  # the forward's first arguments
    roles: Mapping[str, str]  # of the parts that are in no layer, by path
    fixed_parts: tuple[str, ...]  # those that `fixed` runs
    groups: Mapping[str, tuple[str, Mapping[str, str]]]  # each one's path up to a layer's index, and a layer's roles
    window: str  # the path of the number of atoms in one
    # The arguments that stay the same from step to step.
    fixed_arguments: Callable[[Inputs], list[Any]]
    # From the module and the arguments, to `x` and `level`.
    changing: Callable[[Any, Inputs], tuple[Tensor, Tensor] | Declined]
    # From the same, to the operation's other shared inputs, and under each transformer's name, its pairs.
    fixed: Callable[[Any, Inputs], dict[str, Any] | Declined]
    # From the same and the operation's results, to the forward's.
    finish: Callable[..., Any]
    probed: Callable[[Any, Inputs], Inputs]
    resized: Callable[[Inputs, Length, int], Shapes]  # also from the atoms in a window
    level: str  # the argument with the noise level
    method: str = "forward"
    objection: Callable[[Inputs], Declined | None] = lambda given: None
    # What a transformer's layer returns, on meta tensors.
    passed_on: Callable[..., Any] = lambda a, *others, **flags: a.clone()
    options: Mapping[str, Any] = {}  # the operation's
    # What it has a use for beside attention, SwiGLU and a Fourier embedding.
    terms: Callable[[Any, Inputs], Terms] = lambda module, given: Terms(frozenset())

    def layers_of(self, module: nn.Module, group: str) -> list[str]:
        """Their paths. Some models count from one."""
        start = self.groups[group][0]
        paths = (f"{start}{index}" for index in itertools.count(0 if _has_part(module, f"{start}0") else 1))
        return list(itertools.takewhile(functools.partial(_has_part, module), paths))

    def recogniser(self) -> Recogniser:
        def is_shaped_like(module: nn.Module) -> bool:
            has_parts = all(_has_part(module, path) for path in (*self.roles, *self.fixed_parts))
            return has_parts and all(self.layers_of(module, group) for group in self.groups)

        return Recogniser(is_shaped_like, is_shaped_like, functools.partial(_candidates, self))


@dataclass(frozen=True, kw_only=True)
class DenoiserRecipe(Recipe):
    options = ("precision",)
    covers_children = False  # its layers serve training, and the calls that it declines
    tolerance = 1e-3
    checked_calls = (1, 10, 50, 100, 150, 200)  # each at another noise level

    model: Denoiser
    eps: float
    window: int
    head_widths: tuple[int, ...]

    @property
    def description(self) -> str:
        return f"{self.model.name}'s denoiser"

    def claim(self) -> Any:
        return self.model.name, self.eps

    def samples(self) -> Iterator[Inputs]:
        """Its proof takes longer than all others, so it waits for a sampler's first step."""
        yield from ()

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        if is_compiling or (run := under_way.sampling) is None:
            return _OUTSIDE
        given = self.signature.bind(args, kwargs)
        if given and run.served and not is_transformed(args):
            form = _form_of(given)
            # A call like an earlier one needs no walk over a thousand parts: the run's origin covers them.
            for first in [call for known, call in run.served if call.module is module and known == form]:
                if y := self._later_step(run, given):
                    state.calls_of(module)[run.outcome] += 1
                    return self.model.finish(module, given, *(each.to(first.manner.dtype) for each in y))
        return run.declined

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        return _TRAINING if needs_gradient else self.model.objection(given)

    def compute(self, call: Call) -> Any:
        module, features = call.module, self.model.fixed_arguments(call.given)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(features)):
            return _TRAINING
        if isinstance(changing := self.model.changing(module, call.given), Declined):
            return changing
        # A proof's thread has none.
        run = under_way.sampling or Sampling()
        if run.module is not module or not (y := self._later_step(run, call.given)):
            run.forget()
            if isinstance(y := self._first_step(call, run, *changing), Declined):
                run.declined = y
                return y
            run.module, run.outcome = module, call.outcome
            if run is under_way.sampling and run.sealed is not module:
                has_kernels = y[0].is_cuda and call.outcome == Call.outcome
                run.origin = Origin(module, features, y[0].device if has_kernels else None)
                run.parts, run.settings = parts_of(module), _modes(module, changing[0])
        call.outcome = run.outcome
        run.served.append((_form_of(call.given), call))
        return self.model.finish(module, call.given, *(each.to(call.manner.dtype) for each in y))

    def _later_step(self, run: Sampling, given: Inputs) -> list[Tensor] | None:
        """None if the run is stale."""

        def step() -> list[Tensor] | None:
            changing = self.model.changing(run.module, given)
            fits = not isinstance(changing, Declined) and run.settings == _modes(run.module, changing[0])
            return run.prepared(*changing) if fits and run.prepared else None

        y = run.origin and run.origin.checked(step, self.model.fixed_arguments(given))
        if y and all(call.guards.hold(run.parts) for _, call in run.served):
            return y
        run.forget()
        return None

    def _first_step(self, call: Call, run: Sampling, x: Tensor, level: Tensor) -> Any:
        run.preparations += 1
        if run.preparations > _MOST_PREPARATIONS:
            return Declined("its conditioning or its weights keep changing from step to step")
        if _unknown_weight(call.weights):
            return Declined("an adapter adds a bias where the kernels have none", needs_children=True)
        settings_of = functools.cache(lambda path: _settings(call.module.get_submodule(path)))
        if any(settings_of(path) != settings_of(first) for path, first in self.repeats.items()):
            return CHANGED
        settings: dict[str, Any] = {"eps": self.eps, **self.model.options, **state.options_of(call.module)}

        def denoiser(x: Tensor, shared: Inputs) -> Any:
            layers = {group: _layers(call.weights, group, shared.get(group)) for group in GROUPS}
            run.prepared = Prepared(lambda x: prepare_denoiser(x, shared, layers, **settings), x)
            return run.prepared(x, level)

        try:
            if isinstance(fixed := self.model.fixed(call.module, call.given), Declined):
                return fixed
            shared = {**call.weights[""], **fixed, "level": level}
            return call.launch(denoiser, x, {**shared, "fourier_weight": shared["fourier_weight"].flatten()})
        except torch.OutOfMemoryError:
            run.forget()
            return TOO_LARGE

    def terms(self, twin: Any, given: Inputs) -> Terms:
        own, count_eps = self.model.terms(twin, given), self.model.options.get("count_eps", 1)
        constants = (self.eps, count_eps, 2 * torch.pi, *(width**0.5 for width in self.head_widths), *own.constants)
        operations = ATTENTION | {"cos", "relu", "pad", *own.operations}
        return own._replace(operations=operations, constants=constants, masks_logits=True)

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        """On meta tensors, which each new length takes, the first of a list of equal layers stands for the others."""
        if tensors_in(given)[0].is_meta:
            for path in self.repeats:
                vars(twin.get_submodule(path))["forward"] = self.model.passed_on
        with own_code("these shapes"):
            return self.model.probed(twin, super().probed(twin, given))

    def resized(self, arguments: Inputs, length: Length) -> Shapes:
        with own_code("these shapes"):
            return self.model.resized(arguments, length, self.window)

    def draw(self, probe: Probe, name: str, blank: Blank) -> Tensor:
        if name == self.model.level:
            return (1 + probe.normal(()).abs()).expand(blank.shape)
        return probe.normal(blank.shape) if blank.shape[-1] == 3 else probe.rows(blank.shape, (-3, 1))

    def weights(self, draw: Callable[[Any, torch.dtype], Tensor]) -> Callable[[Any, torch.dtype], Tensor]:
        """Its matrices take gigabytes, so those of one shape are different rows of one pool."""
        pool, turns = functools.cache(draw), itertools.count()

        def pooled(shape: Any, dtype: torch.dtype) -> Tensor:
            if len(shape) != 2:
                return draw(shape, dtype)
            return pool((shape[0] + _POOL_ROWS, shape[1]), dtype)[next(turns) % _POOL_ROWS :][: shape[0]].detach()

        return pooled


def shared_level(levels: Tensor) -> Tensor | Declined:
    """From `[B, S]` to `[B]`."""
    if levels.shape[1] > 1 and levels.stride(1) and not bool((levels == levels[:, :1]).all()):
        return Declined("its samples differ in their noise level")
    return levels[:, 0]


def _layers(weights: Mapping[str, Inputs], group: str, pair: Tensor | None) -> list[Inputs]:
    """Layers without a map of their own for the pairs each have a share of their channels."""
    layers = [each for name, each in weights.items() if name.startswith(group)]
    if pair is None:
        return layers
    pairs = [pair] * len(layers) if "pair_weight" in layers[0] else pair.chunk(len(layers), -1)
    return [{**layer, "pair": each} for layer, each in zip(layers, pairs, strict=True)]


def _form_of(given: Inputs) -> list[Any]:
    """It is the same for calls that a prepared run can take without an error."""
    tensors = [each for each in given.values() if isinstance(each, Tensor)]
    flags = [each if state.is_plain(each) else type(each) for each in given.values()]
    return [torch.is_grad_enabled(), flags, [(t.shape, t.dtype, t.device, t.requires_grad) for t in tensors]]


def _modes(module: Any, x: Tensor) -> list[Any]:
    return [state.options_of(module), product_flags(), backend_setting(), autocast_on(x), x.shape[::2], x.dtype]


def _settings(layer: nn.Module) -> list[Any]:
    """What no guard covers in a layer that is a repeat."""
    return [(part.training, state.settings(part)) for part in (layer, *dict(state.descendants(layer)).values())]


def _has_part(module: Any, path: str) -> bool:
    return all((module := module._modules.get(name)) is not None for name in path.split("."))


def _unknown_weight(by_group: Mapping[str, Any]) -> str | None:
    for name, weights in by_group.items():
        group = name.partition(" ")[0]
        known = [each.removeprefix(f"{group}_") for each in GROUPS.get(group, JOINT_NAMES)]
        if name != _FIXED and (unknown := sorted(set(weights).difference(known))):
            return str(unknown[0])
    return None


def _candidates(model: Denoiser, module: nn.Module, judge: Examiner) -> Iterator[DenoiserRecipe]:
    signature = judge.signature(module, len(model.inputs), model.method)
    if signature.positional[: len(model.inputs)] != model.inputs:
        return
    parts: dict[str, Any] = dict(state.descendants(module))

    def source(path: str, roles: str) -> Source:
        """A Fourier embedding has names of its own for the two."""
        weight, bias, *_ = *state.tensors(parts[path]), None
        return Source(path, weight, bias, tuple(roles.split()))

    verdicts: dict[str, Any] = {}
    repeats = {}
    with own_code(f"the sizes of {model.name}'s denoiser"):
        window = operator.attrgetter(model.window)(module)
        sources = {"": tuple(source(*each) for each in model.roles.items())}
        inside = tuple(f"{path}." for path in model.fixed_parts)
        run_once = [path for path, part in parts.items() if f"{path}.".startswith(inside) and state.tensors(part)]
        sources[_FIXED] = tuple(source(path, path) for path in run_once)
        for group, (_, roles) in model.groups.items():
            for index, path in enumerate(paths := model.layers_of(module, group)):
                sources[f"{group} {index}"] = tuple(source(f"{path}.{part}", roles[part]) for part in roles)
                verdicts[path] = judge.verdict(parts[path])
                if not isinstance(verdicts[path], Recipe):
                    raise Unfit(f"its child {path} stays the model's own")
                if index and group in TRANSFORMERS and verdicts[path] is verdicts[paths[0]]:
                    repeats[path] = paths[0]
    names = {
        name: [f"{role}_{kind}" for each in members for role in each.roles for kind in _KINDS[: 1 + bool(each.bias)]]
        for name, members in sources.items()
    }
    if unknown := _unknown_weight(names):
        raise Unfit(f"it has a {unknown.replace('_', ' ')}, and the kernels have none")
    epsilons = {part.eps for part in parts.values() if hasattr(part, "eps") and not part._modules}
    if len(epsilons) != 1:
        raise Unfit("its norms differ in their epsilon")
    yield DenoiserRecipe(
        signature=signature,
        # A layer that the user has excluded or unpatched keeps its own forward.
        outline=judge.outline(module, switched=verdicts),
        sources=sources,
        model=model,
        eps=epsilons.pop(),
        window=window,
        head_widths=tuple(sorted({getattr(each, "head_width", 1) for each in verdicts.values()})),
        repeats=repeats,
    )
