"""What a denoiser was prepared from. Between two steps of a model's own loop, a program may change any of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.nn.children import has_global_hooks
from trinorm.patch import state
from trinorm.patch.proof.guards import REGISTRIES
from trinorm.runtime.signals import raise_if_interruption


class Origin:
    def __init__(self, module: nn.Module, features: Sequence[Any], device_with_kernels: torch.device | None) -> None:
        tensors = [each for each in features if isinstance(each, Tensor)]
        tensors += [each for part in module.modules() for each in state.tensors(part).values()]
        self._features, self._parts = list(map(_identity, features)), _Parts(module)
        self._tensors, self._layouts, self._values = tensors, _layouts(tensors), _Values(tensors, device_with_kernels)

    def checked(self, step: Callable[[], Any], features: Sequence[Any]) -> Any:
        """The step's result, or None if it is stale.

        A model's loop has just waited for the GPU. So the checksum runs while the host queues the step, and the
        other checks while the step runs.
        """
        if not self._values.are_in_place():
            return None
        reading, result = self._values.start_reading(), step()
        is_current = (
            self._parts.are_unchanged()
            and (self._features, self._layouts) == (list(map(_identity, features)), _layouts(self._tensors))
            and not (torch.is_grad_enabled() and any(each.requires_grad for each in self._tensors))
            and self._values.were_unchanged(reading)
        )
        return result if is_current else None


def _identity(each: Any) -> Any:
    return (_layouts([each]), each.shape, each.dtype, each.requires_grad) if isinstance(each, Tensor) else each


def _layouts(tensors: Sequence[Tensor]) -> Any:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors))


class _Parts:
    """Their classes, attributes, weights, children and hooks. There are a thousand, so no Python visits each.

    The denoiser's own hooks run around it, and may keep attributes on it. Guards cover those that it reads.
    """

    def __init__(self, module: nn.Module) -> None:
        self._parts = list(module.modules())[1:]
        held: list[Any] = [vars(part) for part in self._parts]
        held += [each for part in held for name, each in part.items() if _is_container(each) and name not in state.OURS]
        held += [vars(module)[name] for name in REGISTRIES]
        self._empty, self._full = [each for each in held if not each], [each for each in held if each]
        self._before = list(map(type, self._parts)), [each.copy() for each in self._full]

    def are_unchanged(self) -> bool:
        try:
            is_same = (list(map(type, self._parts)), self._full) == self._before
        except (RuntimeError, ValueError) as error:
            raise_if_interruption(error)
            # Another tensor has taken one's place, and their comparison has no single truth.
            return False
        return is_same and not any(self._empty) and not has_global_hooks()


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | set)


class _Values:
    """They are read again, since torch counts no write through `.data`, nor any in inference mode."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device | None) -> None:
        by_start = {each.data_ptr(): each for each in map(Tensor.untyped_storage, tensors)}
        self._storages, self._starts = list(by_start.values()), list(by_start)
        summed = [by_start.pop(at) for at in self._starts if by_start[at].device == device and not at % 16]
        self._now, self._digest = list(map(_bytes_of, by_start.values())), None
        self._before = list(map(Tensor.clone, self._now))
        if device is not None:
            from trinorm.blocks.triton.digest import digest, pieces_of

            self._digest = functools.partial(digest, pieces_of(summed, device))
            self._before.append(self._digest().cpu())
            self._now.append(self._before[-1].pin_memory())

    def are_in_place(self) -> bool:
        """A storage that was resized has given its memory back."""
        return list(map(torch.UntypedStorage.data_ptr, self._storages)) == self._starts

    def start_reading(self) -> torch.cuda.Event | None:
        if self._digest is None:
            return None
        self._now[-1].copy_(sums := self._digest(), non_blocking=True)
        return torch.cuda.current_stream(sums.device).record_event()  # type: ignore[no-any-return]

    def were_unchanged(self, reading: torch.cuda.Event | None) -> bool:
        if reading is not None:
            reading.synchronize()
        return all(map(torch.equal, self._now, self._before))


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
