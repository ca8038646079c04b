"""What the distributed tests' ranks share: placing tensors without communication, and counting what a call uses."""

import contextlib
import weakref

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


def placed(tensor, mesh, *placements):
    """Each rank cuts its part from a tensor that all of them hold."""
    whole = DTensor.from_local(tensor.detach().clone(), mesh, [Replicate()] * mesh.ndim, run_check=False)
    return whole.redistribute(mesh, placements or whole.placements)


def replicated(tree, mesh):
    return tree_map(lambda tensor: placed(tensor, mesh), tree)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Usage(TorchDispatchMode):
    """The collectives started in here, the bytes sent to other ranks, and the bytes of the tensors made in here."""

    def __init__(self, mesh):
        super().__init__()
        self.collectives, self.sent, self.held, self.peak = [], 0, 0, 0
        self._rank, self._seen = mesh.get_rank(), weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented  # so its operations on local parts come here instead
        if "c10d" in function.namespace:
            self.collectives.append(function.__name__)
        if function is torch.ops.c10d.alltoall_base_.default:
            return self._all_to_all(function, *arguments, **(keywords or {}))
        self._seen.update(_storages((arguments, keywords)))
        result = function(*arguments, **(keywords or {}))
        for storage in _storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _all_to_all(self, function, received, sent, group, received_sizes, sent_sizes, *rest, **keywords):
        """Through copies that are not counted, because gloo's thread lets go of its tensors at some later time."""
        self.sent += (sum(sent_sizes) - sent_sizes[self._rank]) * sent.itemsize
        arriving = torch.empty_like(received)
        work = function(arriving, sent.clone(), group, received_sizes, sent_sizes, *rest, **keywords)
        torch.distributed.Work.unbox(work).wait()
        received.copy_(arriving)
        return work

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if type(leaf) is torch.Tensor and not leaf.is_meta]


@contextlib.contextmanager
def refused(mesh, messages, kind, cause):
    """The body must raise before any collective. Its message joins `messages`, to be compared between ranks."""
    with Usage(mesh) as usage, pytest.raises(kind, match=cause) as caught:
        yield
    assert not usage.collectives
    messages.append(str(caught.value))
