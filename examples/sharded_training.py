"""Trains one triangle update on a pair representation whose rows are spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/sharded_training.py [--length N] [--device cpu]

It takes one GPU a process if there are enough of them, and otherwise runs on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh

import trinorm


def main() -> None:
    enough_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=51, help="the number of residues, N")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if enough_gpus else "cpu")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, for example: torchrun --standalone --nproc-per-node 2 " + __file__)
    length, device, channels = arguments.length, arguments.device, 128

    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    # The same seed gives every rank the same weights. Their gradients come back summed, so they stay the same.
    torch.manual_seed(0)
    update = trinorm.nn.TriangleMultiplication(channels, device=device)
    optimizer = torch.optim.Adam(update.parameters(), lr=1e-3)

    # Each rank makes only its own rows of [batch, N, N, C].
    torch.manual_seed(1 + dist.get_rank())
    pairs, target = (
        dtensor.empty(1, length, length, channels, device_mesh=mesh, placements=[dtensor.Shard(1)]) for _ in range(2)
    )
    pairs.to_local().normal_()
    target.to_local().copy_(pairs.to_local().tanh() + 1)
    if dist.get_rank() == 0:
        print(f"{mesh.size()} ranks on {device}; the first holds {tuple(pairs.to_local().shape)}")

    for step in range(5):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            result = pairs + update(pairs)
        loss = (result - target).square().sum().full_tensor() / target.numel()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
