"""Train a small stack of triangle updates twice, on trinorm and in plain PyTorch, and compare the loss curves.

The model sees a quarter of the distances in a random cloud of points, and learns to fill in the rest.
"""

import argparse
import math
import sys

import torch
from torch import nn

from trinorm.nn import TriangleMultiplication


class PlainTriangleMultiplication(TriangleMultiplication):
    """The same parameters, in plain PyTorch."""

    def forward(self, x, mask):
        z = self.norm_in(x)
        mask = mask[..., None]
        a = mask * self.left_gate(z).sigmoid() * self.left(z)
        b = mask * self.right_gate(z).sigmoid() * self.right(z)
        t = torch.einsum("bikh,bjkh->bijh" if self.direction == "outgoing" else "bkih,bkjh->bijh", a, b)
        return self.out_gate(z).sigmoid() * self.out(self.norm_out(t))


class Model(nn.Module):
    def __init__(self, update_type, dim):
        super().__init__()
        self.embed = nn.Linear(2, dim)
        self.updates = nn.ModuleList(update_type(dim, direction=way) for way in ("outgoing", "incoming") * 2)
        self.read_out = nn.Linear(dim, 1)

    def forward(self, features, mask):
        x = self.embed(features).float()
        for update in self.updates:
            x = x + update(x, mask)
        return self.read_out(x).squeeze(-1)


def draw_batch(batch, length, device):
    """Clouds of different sizes, padded to one length."""
    points = torch.randn(batch, length, 3, device=device)
    present = torch.arange(length, device=device) < torch.randint(length // 2, length + 1, (batch, 1), device=device)
    mask = present[:, :, None] & present[:, None, :]
    distances = torch.cdist(points, points)
    shown = (torch.rand_like(distances) < 0.25).triu()
    shown = (shown | shown.mT) & mask
    return torch.stack([distances * shown, shown.float()], -1), mask, distances


def train(update_type, dtype, device, options):
    """The loss at each step. Every run starts from the same weights and sees the same batches."""
    torch.manual_seed(0)
    model = Model(update_type, options.dim).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    losses = []
    for step in range(options.steps):
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 + math.cos(math.pi * step / options.steps)) / 2
        features, mask, distances = draw_batch(options.batch, options.length, device)
        with torch.autocast(device, dtype):
            loss = ((model(features, mask) - distances).square() * mask).sum() / mask.sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    for name, default in (("steps", 300), ("batch", 4), ("length", 72), ("dim", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, plain = (
        train(update_type, getattr(torch, options.dtype), device, options)
        for update_type in (TriangleMultiplication, PlainTriangleMultiplication)
    )

    print(f"mean loss in {options.dtype}\n{'steps':>9} {'trinorm':>9} {'PyTorch':>9}")
    gaps = []
    for steps in torch.arange(options.steps).chunk(6):
        print(f"{steps[0] + 1:4}-{steps[-1] + 1:<4} {ours[steps].mean():9.4f} {plain[steps].mean():9.4f}")
        gaps.append((ours[steps].mean() / plain[steps].mean() - 1).abs())
    gap = torch.stack(gaps).max()
    print(f"largest gap: {gap:.2%}")
    return 0 if gap < 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
