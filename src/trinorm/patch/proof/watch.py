"""Records the torch operations of one run of a stand-in, and keeps that run from touching anything else."""

import contextlib
import itertools
import numbers
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trinorm.patch.proof.reads import Reads
from trinorm.patch.proof.shapes import is_mask, mapped, on_meta, tensors_in
from trinorm.patch.proof.terms import MOVES, QUERIES, RESHAPES, SELECTIONS, SIZED, Step, Terms
from trinorm.patch.proof.unfit import Unfit
from trinorm.runtime.internals import is_operator

# From a tensor like the child's first argument, to a result like the child's.
Called = Mapping[str, Callable[[Tensor], Any]]

_NUMBER = "_trinorm_number"
# Meta tensors claim a device of the call's type with this index, so a model's cache never hands them to a real call.
_NOWHERE = 99
_WITH_DIMENSIONS = MOVES | SIZED | {"layer_norm", "rms_norm", "softmax", "sum", "mean", "var", "std", "var_mean"}
_WITH_DIMENSIONS |= {"std_mean", "norm", "linalg_vector_norm", "conv2d", "gather", "amax"}


class _Running(threading.local):
    watch: "Watch | None" = None


running = _Running()


class Watch(TorchFunctionMode):
    """With `reads` the run is on meta tensors. Only the module's own code is held to the terms as it runs."""

    def __init__(
        self, terms: Terms, device: torch.device, called: Called, *, is_own: bool, reads: Reads | None = None
    ) -> None:
        super().__init__()
        self.terms, self.device, self.called, self.is_own, self.reads = terms, device, called, is_own, reads
        self.needs_gradient = False
        self.steps: list[Step] = []
        self.sizes: list[int] = []  # of each reshaped tensor
        self.largest = 0
        self.events: list[tuple[Any, ...]] = []  # the draws and the calls of children, whose order matters
        self.passed: list[Tensor] = []  # to the children that are called
        self.returned: list[Tensor] = []  # by them
        self.weight_products: set[torch.dtype] = set()
        self.layers: dict[str, tuple[Tensor, Tensor]] | None = None  # if wanted, each part's first input and output
        self._numbers, self._is_paused, self._refusal = itertools.count(), False, ""
        self._generator = torch.Generator().manual_seed(1)
        self._mark = object()
        self._features: set[int] = set()  # the numbers of the terms' features, and of what is made from them alone
        self._asked: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def over(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """The module's own code may use these tensors, and those that it makes."""
        self._number(tensors)
        self._features.update(self.numbers_of(self.terms.features))
        running.watch = self
        try:
            with self, self.reads.following() if self.reads else contextlib.nullcontext():
                yield
        finally:
            running.watch = None
            # The forward may have caught the refusal.
            if self._refusal:
                raise Unfit(self._refusal) from None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        if self.reads:
            self.reads.is_paused = True
        try:
            yield
        except Unfit as unfit:
            self._refusal = str(unfit)
            raise
        finally:
            self._is_paused = was_paused
            if self.reads:
                self.reads.is_paused = was_paused

    def refuse(self, reason: str) -> None:
        """Unless it is the watch's own code that runs."""
        if not self._is_paused:
            self._refusal = reason
            raise Unfit(reason)

    def note_read(self, path: str, part: Any, name: str) -> None:
        if self.reads and not self._is_paused and (path, name) not in self._asked:
            self._asked.add((path, name))
            with self.paused():
                self.reads.attribute(path, part, name)

    def call(self, path: str, part: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call of one of the stand-in's parts."""
        if path in self.called:
            with self.paused():
                return self._stub(path, args, kwargs)
        if self.layers is None:
            return part.forward(*args, **kwargs)
        with self.paused():
            x = tensors_in([*args, *kwargs.values()])[0].clone()
        y = part.forward(*args, **kwargs)
        with self.paused():
            self.layers.setdefault(path, (x, mapped(Tensor.clone, y)))
        return y

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return func(*args, **(kwargs or {}))
        with self.paused():
            return self._operate(_name_of(func), func, args, kwargs or {})

    def _operate(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in QUERIES or (name == "type" and len(args) == 1 and not kwargs):
            return self._answer(name, function, args, kwargs)
        if name == "dropout" and not (kwargs.get("training", True) and kwargs.get("p", 1)):
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention" and (kwargs.get("dropout_p") or any(args[4:5])):
            name = "dropout in attention"
        if name == "rand_like":
            like, name, function = args[0], "rand", torch.rand
            args, kwargs = (like.shape,), {"dtype": like.dtype, "device": like.device, **kwargs}
        operands = self.numbers_of([*args, *kwargs.values()])
        is_on_features = self._features.issuperset(operands)
        if self.is_own:
            self.terms.admit(name, is_on_features)
        if self.reads and torch.device in map(type, (*args, *kwargs.values())):
            args, kwargs = mapped(self._real_device, (args, kwargs), torch.device)
        if name in ("rand", "randn", "dropout"):
            result = self._draw(name, function, args, kwargs)
        elif self.reads:
            result = on_meta(name, function, args, kwargs, self.device.type)
        else:
            result = function(*args, **kwargs)
        self._record(name, operands, args, kwargs, result)
        if is_on_features and self.terms.features:
            self._features.update(self.numbers_of(result))
        elif name == "setitem":
            self._features.discard(operands[0])
        return result

    def _answer(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.reads and name in ("device", "is_cuda", "is_cpu", "is_meta", "requires_grad") and args[0].is_meta:
            answers = {"device": torch.device(self.device.type, _NOWHERE), "requires_grad": self.needs_gradient}
            return answers.get(name, name == f"is_{self.device.type}")
        return function(*args, **kwargs)

    def _real_device(self, device: torch.device) -> torch.device:
        return torch.device("meta") if device.index == _NOWHERE else device

    def _draw(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """From a generator of its own: other threads go on drawing from torch's."""
        if name == "dropout":
            like, rate = args[0] if args else kwargs["input"], kwargs["p"]
        else:
            like = torch.empty(*args, **kwargs)
        self.events.append((name, tuple(like.shape), like.dtype, like.device.type))
        if like.is_meta:
            return like
        noise = (torch.randn if name == "randn" else torch.rand)(like.shape, generator=self._generator).to(like.device)
        if name != "dropout":
            return noise.bfloat16().to(like.dtype)  # the same numbers in every dtype
        dropped = like * ((noise >= rate) / (1 - rate)).to(like.dtype)
        return like.copy_(dropped) if kwargs.get("inplace") else dropped

    def _stub(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Both sides call this child, so its arguments are compared, and its result may be any."""
        values = [*args, *kwargs.values()]
        tensors = tensors_in(values)
        flags = tuple(sorted(repr(value) for value in values if not isinstance(value, Tensor) and value))
        self.steps.append(Step(f"child {path}", flags, self.numbers_of(values)))
        self.events.append((f"child {path}", flags, *(tensor.dtype for tensor in tensors)))
        self.passed += [tensor.clone() for tensor in tensors]

        def like(tensor: Tensor) -> Tensor:
            if tensor.is_meta:
                return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            drawn = torch.randn(tensor.shape, generator=self._generator).to(tensor).requires_grad_(self.needs_gradient)
            self.returned.append(drawn)
            return drawn.clone()

        result = mapped(like, self.called[path](tensors_in([*args, *kwargs.values()])[0]))
        self._number(tensors_in(result))
        return result

    def numbers_of(self, arguments: Any) -> tuple[int, ...]:
        """Those of the tensors among them, in the order in which the run got or made its tensors."""
        marks = [vars(tensor).get(_NUMBER, (None, -1)) for tensor in tensors_in(arguments)]
        if self.is_own and any(mark is not self._mark for mark, _ in marks):
            raise Unfit("its forward uses a tensor that is neither an input nor one of the formula's weights")
        return tuple(number for _, number in marks)

    def _number(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            vars(tensor)[_NUMBER] = self._mark, next(self._numbers)

    def _record(self, name: str, operands: tuple[int, ...], args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = tensors_in(result)
        others = list(_leaves([args[2:] if name == "setitem" else args, list(kwargs.items())]))
        counts_integers = name not in _WITH_DIMENSIONS or name == "setitem"
        constants = [each for each in others if type(each) is float or (counts_integers and type(each) is int)]
        dropped = (float, int) if counts_integers or name in SIZED else (float,)
        settings = [each for each in others if type(each) not in dropped]
        context: list[Any] = [operands, settings, [(each.dtype, each.dim()) for each in results]]
        if name in SELECTIONS and not any(map(is_mask, args[1:2])):
            context.append(_share(args[0], args[0][args[1]] if name == "setitem" else result))
        self.largest = max([self.largest, *map(Tensor.numel, results)])
        if name in RESHAPES:
            self.sizes += result.shape
        if name == "linear":
            self.weight_products.add(result.dtype)
        self.steps.append(Step(name, tuple(map(self.terms.label, constants)), tuple(context)))
        self._number(results)


def _name_of(function: Any) -> str:
    if is_operator(function):
        return str(function)
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    if name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"):
        return str(name[3:-2])
    return "host float" if name == "__float__" else "to bool" if name == "bool" else str(name.strip("_"))


def _leaves(value: Any) -> Iterator[Any]:
    """The numbers, strings and dtypes among an operation's arguments."""
    if isinstance(value, tuple | list):
        for member in value:
            yield from _leaves(member)
    elif isinstance(value, bool | str | torch.dtype):
        yield value
    elif isinstance(value, numbers.Real):
        yield int(value) if isinstance(value, numbers.Integral) else float(value)


def _share(whole: Tensor, part: Tensor) -> list[str]:
    """A bound such as that of `keys[:, :100]` shows only at a length that exceeds it."""
    sizes = zip(whole.shape, part.shape, strict=True) if whole.dim() == part.dim() else [(whole.numel(), part.numel())]
    return ["all" if taken == size else "some" if taken else "none" for size, taken in sizes]
