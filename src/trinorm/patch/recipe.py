"""What a recogniser is, and the recipe that it finds for a module."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from trinorm.patch.call import Call, Declined, Inputs, Manner
from trinorm.patch.proof.form import Blank
from trinorm.patch.proof.guards import Proof
from trinorm.patch.proof.outcome import Outcome, agree_overall
from trinorm.patch.proof.outline import Outline
from trinorm.patch.proof.probe import Probe
from trinorm.patch.proof.shapes import tensors_in
from trinorm.patch.proof.terms import Terms
from trinorm.patch.proof.watch import Called
from trinorm.patch.signature import Signature
from trinorm.patch.weights import Sources

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """How trinorm computes one method of the modules of one class and configuration: a layer, a block or a whole stack.

    A recipe is a claim. No call takes it until `proof.prove` has shown it to hold for calls of that form.
    """

    options: ClassVar[tuple[str, ...]] = ()  # those of `patch` that it takes
    covers_children: ClassVar[bool] = True  # or else they are switched too
    keeps_order: ClassVar[bool] = False  # whether its result must lie in memory as the module's own does
    tolerance: ClassVar[float] = 1e-4  # of a row's relative error in fp32
    checked_calls: ClassVar[tuple[int, ...]] = (1,)  # by `verify`. A loop or a whole model has none.
    # In the place of `proof.prove`, with its arguments, for a recipe whose proof is made of others.
    own_proof: ClassVar[Callable[..., Proof] | None] = None
    weight_scales: ClassVar[tuple[float, ...]] = (1,)  # one comparison for each

    signature: Signature
    outline: Outline
    sources: Sources
    # By path, the layers that are like an earlier one, with its path. On meta tensors they have no parts.
    repeats: dict[str, str] = field(default_factory=dict)
    # By the form of a call. There are several where modules differ in what their code reads, such as `training`.
    proofs: dict[Hashable, list[Proof]] = field(default_factory=dict, init=False, compare=False, repr=False)
    # What the samples' proofs read from the module's parts, by path and name, for the compiler to guard.
    settings: dict[tuple[str, str], Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def compute(self, call: Call) -> Any:
        """The method's result. Until it has drawn or overwritten anything, it may return `Declined`."""

    @abstractmethod
    def terms(self, twin: Any, given: Inputs) -> Terms: ...

    @abstractmethod
    def samples(self) -> Iterable[Inputs]:
        """The calls that `patch` proves before it switches a module, with a `Blank` for each tensor."""

    @abstractmethod
    def claim(self) -> Any:
        """Plain values that tell it from the other recipes of its class, beside its sources."""

    def shortcut(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_compiling: bool) -> Any:
        """A result or `Declined` that spares the call the usual steps, or None."""
        return None

    def objection(self, given: Inputs, needs_gradient: bool) -> Declined | None:
        """From the call's shapes, dtypes and flags alone."""
        return None

    def fall_back(self, own: Any, module: Any, args: Any, kwargs: Any, declined: Declined) -> Any:
        return own(module, *args, **kwargs)

    @property
    def needs(self) -> tuple[str, ...]:
        """The children that must be switched themselves."""
        return ()

    def called(self, given: Inputs) -> Called:
        """The parts that `compute` calls, as the module's own code does."""
        return {}

    def tensors_used(self) -> list[tuple[str, str]]:
        """Paths and names."""
        named = [(each.path, name) for group in self.sources.values() for each in group for name in each[1:3]]
        return [(path, name) for path, name in named if isinstance(name, str)]

    def probed(self, twin: Any, given: Inputs) -> Inputs:
        """The arguments for a proof: on the model's plain path, and with a stand-in for any that is not a flag."""
        return {**given, **{flag.name: flag.plain for flag in self.signature.kernels}}

    def channels(self, name: str) -> int:
        """How many of this input's last dimensions have a fixed size. A mask has none."""
        return 0 if "mask" in name else 1

    def resized(self, arguments: Inputs, length: Callable[[int], int]) -> Shapes:
        """The inputs' shapes for other lengths."""
        blanks = {name: each for name, each in arguments.items() if isinstance(each, Blank)}
        free = {
            name: len(each.shape) - self.channels(name) * each.dtype.is_floating_point for name, each in blanks.items()
        }
        return {
            name: (*map(length, each.shape[: free[name]]), *each.shape[free[name] :]) for name, each in blanks.items()
        }

    def draw(self, probe: Probe, name: str, blank: Blank) -> Tensor:
        is_mask = not (self.channels(name) and blank.dtype.is_floating_point)
        return probe.mask(blank.shape) if is_mask else probe.rows(blank.shape, (-4, 1))

    def weights(self, draw: Callable[[Any, torch.dtype], Tensor]) -> Callable[[Any, torch.dtype], Tensor]:
        """How a stand-in gets a weight of some shape and dtype. A large model may share them."""
        return draw

    def manners(self, own: Outcome) -> Iterable[Manner]:
        """Those that might give the module's own outcome."""
        return [Manner(tensors_in(own.result)[0].dtype)]

    def has_products_in(self, dtype: torch.dtype, own: Outcome) -> bool:
        """Whether the module's own products with weights have the dtype that trinorm's would."""
        return own.watch.weight_products <= {dtype}

    def agrees(self, own: Tensor, ours: Tensor, narrowest: torch.dtype) -> bool:
        """In a call's own dtypes."""
        return agree_overall(own, ours, narrowest)

    def identity(self) -> Any:
        return type(self).__name__, self.signature.method, self.claim(), dict(self.sources)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Loading proves again, since the model's code and trinorm's may both have changed.
        return dict, ()


class Examiner(Protocol):
    """What a recogniser may ask of the `Judge`, which knows every model."""

    def verdict(self, module: nn.Module) -> Recipe | str | None: ...

    def signature(self, module: nn.Module, inputs: int, method: str = "forward") -> Signature: ...

    def outline(self, module: nn.Module, called: Container[str] = (), switched: Container[str] = ()) -> Outline: ...


class Recogniser(NamedTuple):
    # A quick look at the module's structure, to decide whether it is worth a proof.
    is_shaped_like: Callable[[nn.Module], bool]
    # Whether a reader of the report expects the module in it. It is then tried too, and a failure gets a line.
    is_expected: Callable[[nn.Module], bool]
    # The recipes that might hold, of which the first that is proved is taken. It may raise `Unfit`, with the reason.
    candidates: Callable[[nn.Module, Examiner], Iterable[Recipe]]
