"""Every operation. `tune`, `check`, the compile tests and the contract test cover what is listed here."""

from trinorm.ops.attention.api import BIASED_ATTENTION
from trinorm.ops.norm.api import NORM
from trinorm.ops.single_layer.api import SINGLE_LAYER
from trinorm.ops.transition.api import TRANSITION
from trinorm.ops.triangle_attention.api import TRIANGLE_ATTENTION
from trinorm.ops.triangle_multiply.api import TRIANGLE_MULTIPLY

OPERATIONS = (NORM, TRIANGLE_MULTIPLY, BIASED_ATTENTION, TRIANGLE_ATTENTION, TRANSITION, SINGLE_LAYER)
