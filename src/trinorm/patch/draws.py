"""For a call that is given up halfway, and made again another way."""

import random
from collections.abc import Callable

import numpy
import torch

from trinorm.runtime.torch.tracing import is_capturing


def rewinder() -> Callable[[], None]:
    """A function that takes torch's, Python's and NumPy's random numbers back to now."""
    generators = [torch.default_generator, *(() if is_capturing() else torch.cuda.default_generators)]
    torchs, pythons, numpys = [each.get_state() for each in generators], random.getstate(), numpy.random.get_state()

    def rewind() -> None:
        for generator, state in zip(generators, torchs, strict=True):
            generator.set_state(state)
        random.setstate(pythons)
        numpy.random.set_state(numpys)

    return rewind
