"""Every operation. `tune`, `check`, the compile tests and the contract test cover what is listed here."""

from trinorm.ops.attention.api import BIASED_ATTENTION
from trinorm.ops.denoiser.api import DENOISER
from trinorm.ops.diffusion_transformer.api import DIFFUSION_TRANSFORMER
from trinorm.ops.norm.api import NORM
from trinorm.ops.outer_product_mean.api import OUTER_PRODUCT_MEAN
from trinorm.ops.pair_bias_attention.api import PAIR_BIAS_ATTENTION
from trinorm.ops.pair_weighted_average.api import PAIR_WEIGHTED_AVERAGE
from trinorm.ops.pairformer.api import PAIRFORMER
from trinorm.ops.reverse_step.api import REVERSE_STEP
from trinorm.ops.transition.api import TRANSITION
from trinorm.ops.triangle_attention.api import TRIANGLE_ATTENTION
from trinorm.ops.triangle_multiply.api import TRIANGLE_MULTIPLY

OPERATIONS = (
    NORM,
    TRIANGLE_MULTIPLY,
    BIASED_ATTENTION,
    TRIANGLE_ATTENTION,
    TRANSITION,
    OUTER_PRODUCT_MEAN,
    PAIR_WEIGHTED_AVERAGE,
    PAIR_BIAS_ATTENTION,
    PAIRFORMER,
    DIFFUSION_TRANSFORMER,
    DENOISER,
    REVERSE_STEP,
)
