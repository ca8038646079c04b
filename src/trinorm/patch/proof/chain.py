"""The proof that a stack does nothing but pass its representations through its layers in turn.

No operation is allowed between the layers, so no values need comparing, and a run on meta tensors shows it all.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch.call import Inputs
from trinorm.patch.proof.form import Form
from trinorm.patch.proof.reads import Reads
from trinorm.patch.proof.shapes import blank, mapped, tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.trace import call_own
from trinorm.patch.proof.twin import twin_of
from trinorm.patch.proof.unfit import Unfit, own_code
from trinorm.patch.proof.watch import Watch
from trinorm.patch.recipe import Recipe
from trinorm.patch.signature import Signature


def layers_form(
    stack: Recipe, module: nn.Module, form: Form, reads: Reads, layer: Signature, paths: Sequence[str], carried: Any
) -> Form:
    """That of each layer's call. `carried` names its results, as the arguments that they are for the next."""
    # OpenFold tries chunk sizes out on a layer, and Boltz passes its own. No result depends on them.
    arguments = {name: each for name, each in form.arguments.items() if name not in stack.signature.chunks}
    given = {**arguments, **{name: blank(*each[:3]) for name, each in form.blanks.items()}}
    watch = _ChainWatch(Terms(frozenset()), form.device, dict.fromkeys(paths, Tensor.clone), is_own=True, reads=reads)
    watch.layer, watch.carried, watch.expected, watch.paths = layer, carried, dict(given), []
    with own_code("meta tensors"), form.modes():
        twin = twin_of(module, lambda each: torch.empty_like(each, device="meta"), stack.outline.stand_ins, paths)
        with watch.over(tensors_in(given)):
            result = call_own(twin, stack.signature, given | dict.fromkeys(stack.signature.chunks))
    asked = reads.guards({path: {} for path in paths})
    if asked.attributes:
        raise Unfit(f"its forward asks a layer for its {asked.attributes[0][1]}")
    if watch.steps or watch.paths != list(paths) or _marks(result) != _marks(watch.results()):
        raise Unfit("its forward does more than call its layers in turn")
    return form._replace(arguments={name: arguments.get(name, watch.expected[name]) for name in layer.defaults})


def _marks(value: Any) -> Any:
    return mapped(lambda tensor: ("tensor", id(tensor)), value)


class _ChainWatch(Watch):
    """An argument of a layer must be the stack's own of that name, or else one flag for all the layers."""

    layer: Signature
    carried: Any
    expected: dict[str, Any]
    paths: list[str]

    def results(self) -> Any:
        return mapped(self.expected.get, self.carried, str)

    def _stub(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given: Inputs | None = self.layer.bind(args, kwargs)
        for name, value in (given or {}).items():
            is_flag = isinstance(value, bool | int | float | str | None)
            if _marks(self.expected.setdefault(name, value) if is_flag else self.expected.get(name)) != _marks(value):
                given = None
        if given is None:
            raise Unfit(f"its forward calls {path} with other arguments than its own")
        self.paths.append(path)
        # The tensors that have been passed stay alive, so that no other gets the identity of one.
        self.passed += tensors_in(given)
        for name in [self.carried] if isinstance(self.carried, str) else self.carried:
            self.expected[name] = mapped(lambda x: blank(x.shape, range(x.dim()), x.dtype), self.expected[name])
        return self.results()
