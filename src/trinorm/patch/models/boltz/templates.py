"""Boltz makes a template pass for every input. Without a template, it multiplies all that it computed by zero.

That gives zeros unless something is not finite. So the pass is skipped only where the inputs and weights are too small
for any sum to overflow, and the random numbers that its stack would have drawn are drawn all the same.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch import state
from trinorm.patch.call import NOT_PLAIN, Call, Declined, Inputs, Manner
from trinorm.patch.deferral.mode import resumed
from trinorm.patch.layers.pair_stack import StackRecipe, runs_singly
from trinorm.patch.proof.compare import Bench
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.guards import Proof
from trinorm.patch.proof.terms import LAYERS, Terms
from trinorm.patch.proof.trace import trace
from trinorm.patch.proof.twin import parts_of
from trinorm.patch.proof.unfit import Unfit
from trinorm.patch.proof.watch import Called
from trinorm.patch.recipe import Examiner, Recipe, Recogniser
from trinorm.patch.run import run
from trinorm.patch.weights import Source
from trinorm.runtime.arithmetic import autocast_on
from trinorm.runtime.torch.tracing import is_capturing

_NORMS, _MAPS = ("z_norm", "v_norm"), ("z_proj", "a_proj", "u_proj")
# The features that it reads, each with its sizes after the batch, the template and the token.
_FEATURES = {
    "template_frame_rot": (3, 3),
    **dict.fromkeys(("template_frame_t", "template_cb", "template_ca"), (3,)),
    **dict.fromkeys(("template_mask_frame", "template_mask_cb", "visibility_ids"), ()),
}
_OPERATIONS = "any clamp eq gt cdist linspace long one_hot where relu"
# With these, the largest sum is a triangle product's variance: 1e21 times the weights' eighth power at 10,000 tokens.
_LARGEST_WEIGHT, _LARGEST_PAIR, _LARGEST_FEATURE = 32, 1e15, 1
_PROBED_LENGTH = 7


@dataclass(frozen=True, kw_only=True)
class TemplatesRecipe(Recipe):
    covers_children = False
    checked_calls = ()
    description = "empty template pass, skipped"

    def claim(self) -> Any:
        return ()

    def samples(self) -> Iterator[Inputs]:
        yield from ()

    def terms(self, twin: Any, given: Inputs) -> Terms:
        return Terms(LAYERS | {*_OPERATIONS.split()})

    def called(self, given: Inputs) -> Called:
        return {"pairformer": lambda x: x}

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        z, types = given["z"], (twin.a_proj.in_features - twin.num_bins - 5) // 2
        rows = (len(z), 1, z.shape[1])

        def filled(shape: tuple[int, ...]) -> Tensor:
            if z.is_meta:
                return torch.empty(shape, device="meta")
            return torch.arange(torch.Size(shape).numel(), device=z.device).view(shape).sin()

        feats = {name: filled((*rows, *sizes)) for name, sizes in (_FEATURES | {"template_restype": (types,)}).items()}
        feats |= {"template_mask": torch.zeros(rows, device=z.device), "asym_id": filled(rows[::2])}
        return {**super().probed(twin, given), "feats": feats}

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        if not (runs_singly(module) or runs_singly(module.pairformer) or is_capturing()):
            feats = (self.signature.bind(args, kwargs) or {}).get("feats")
            mask = feats.get("template_mask") if type(feats) is dict else None
            if type(mask) is Tensor and mask.dim() == 3 and mask.shape[1] == 1 and not mask.any():
                return None
        return resumed(self.signature.function, module, *args, **kwargs)

    def own_proof(self, module: nn.Module, form: Form, may_compute: Callable[[bool], bool]) -> Proof:  # type: ignore[override]
        """With random weights, features and results of its stack, a small call of the same operations gives zeros."""
        real = trace(self, module, form)
        guards, z = real.reads.guards(parts_of(module)), form.blanks["z"]
        small = form.resized(self.resized(form.arguments, lambda size: min(size, _PROBED_LENGTH)))
        try:
            if real.refusal or trace(self, module, small).key != real.key:
                raise real.refusal or Unfit("its operations depend on its shapes")
            own = Bench(self, module, small, None).own()
            pairs = (*small.blanks["z"].shape[:-1], module.get_submodule("z_proj").out_features)
            is_zero = (
                isinstance(own.result, Tensor) and own.result.shape == own.given["z"].shape and not own.result.any()
            )
            has_one_stack = len(own.watch.events) == 1 and [it.shape for it in own.watch.passed] == [pairs, pairs[:-1]]
            if not (is_zero and has_one_stack and len(z.shape) == 4):
                raise Unfit("it does more than multiply its stack's result by the templates' mask")
        except Unfit as unfit:
            return Proof(guards, Declined(str(unfit)))
        return Proof(guards, Manner(own.result.dtype, (own.watch.passed[0].dtype == own.result.dtype,)))

    def compute(self, call: Call) -> Any:
        module, z, mask, feats = call.module, call.given["z"], call.given["pair_mask"], call.given["feats"]
        features = [feats[name] for name in (*_FEATURES, "template_restype") if name in feats]
        if any(type(each) is not Tensor or each.shape[:3] != (len(z), 1, z.shape[1]) for each in features):
            return NOT_PLAIN
        weights, others = (torch.cat([it.flatten() for it in own]) for own in (module.parameters(), [mask, *features]))
        sizes = torch.stack([torch.linalg.vector_norm(each, torch.inf).float() for each in (weights, z, others)])
        is_small = all(map(float.__le__, sizes.tolist(), (_LARGEST_WEIGHT, _LARGEST_PAIR, _LARGEST_FEATURE)))
        if not is_small or torch.float16 in (autocast_on(z), z.dtype):
            return Declined("its values are so large that its sums might overflow")
        dtype = call.manner.dtype if call.manner.details[0] else torch.float32
        pairs = z.new_empty((), dtype=dtype).expand(*z.shape[:-1], module.z_proj.out_features)
        stack = state.recipe_of(module.pairformer)
        flags = {"use_kernels": call.given["use_kernels"]} if "use_kernels" in call.given else {}
        if declined := run(stack, module.pairformer, (pairs, mask), flags, stack.draw_only):
            return declined
        return torch.zeros(z.shape, dtype=call.manner.dtype, device=z.device)


def _is_shaped_like(module: nn.Module) -> bool:
    return module._modules.keys() >= {*_NORMS, *_MAPS, "pairformer"} and hasattr(module, "num_bins")


def _candidates(module: Any, judge: Examiner) -> Iterator[TemplatesRecipe]:
    signature = judge.signature(module, 3)
    if isinstance(judge.verdict(module.pairformer), StackRecipe) and signature.inputs == ("z", "feats", "pair_mask"):
        sources = tuple(Source(name, "weight", "bias" if name in _NORMS else None, (name,)) for name in _NORMS + _MAPS)
        outline = judge.outline(module, switched=["pairformer"])
        yield TemplatesRecipe(signature=signature, outline=outline, sources={"": sources})


TEMPLATES = Recogniser(_is_shaped_like, lambda module: False, _candidates)
