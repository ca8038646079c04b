"""OpenDDE, which descends from Protenix, and whose other layers are found as that model's."""

from typing import Any

from torch import Tensor

from trinorm.patch.call import Inputs
from trinorm.patch.layers.pair_block import Steps
from trinorm.patch.models import protenix
from trinorm.patch.models.model import Model


def _pairformer(block: Any, steps: Steps, given: Inputs, z: Tensor, mask: Any) -> tuple[Tensor | None, Tensor]:
    return protenix.pairformer_steps(block, steps, given, z, mask, 0, extra_attn_bias=given["extra_attn_bias"])


MODEL = Model(
    (protenix.BLOCK._replace(name="OpenDDE", forward=_pairformer).recogniser(),),
    stand_ins={"opendde.model.layer_norm.layer_norm.FusedLayerNorm.forward": protenix.plain_layer_norm},
)
