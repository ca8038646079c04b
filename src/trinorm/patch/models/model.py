"""What a model's file provides."""

from types import MappingProxyType
from typing import NamedTuple

from trinorm.patch.proof.outline import StandIns
from trinorm.patch.recipe import Recogniser
from trinorm.patch.signature import KernelFlag


class Model(NamedTuple):
    recognisers: tuple[Recogniser, ...]  # for its blocks, layers, stacks and methods
    kernel_flags: tuple[KernelFlag, ...] = ()
    # Plain torch for those of its methods that a proof cannot watch. They are taken on trust.
    stand_ins: StandIns = MappingProxyType({})
    # The ends of the class names that the report mentions if they stay the model's own.
    heavy_layers: tuple[str, ...] = ()
