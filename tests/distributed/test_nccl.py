"""One rank under NCCL, which is as many as one card allows."""

import pytest
import torch
import torch.distributed as dist
from support import sharded_norms, sharded_triangles
from torch.distributed.device_mesh import init_device_mesh

from trinorm.ops.triangle_multiply.sharded import exchange

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cuda", (1,))
        dist.destroy_process_group()


@pytest.mark.parametrize(("direction", "message_bytes"), [("outgoing", 1 << 20), ("incoming", 0)])
@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16, "bias": False}, {"dtype": torch.bfloat16, "memory": "low"}]
)
def test_the_triangle_update(mesh, monkeypatch, direction, message_bytes, options):
    monkeypatch.setattr(exchange, "MESSAGE_BYTES", message_bytes)
    stages = sharded_triangles.check_accuracy(mesh, 201, 128, 128, direction=direction, **options)
    assert sharded_triangles.is_fused(stages)


def test_a_norm(mesh, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    assert sharded_norms.check_form(mesh, "add_layer_norm", [1], torch.bfloat16, False)
