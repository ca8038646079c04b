"""Patch a Boltz Pairformer stack and compare it with the original. Needs boltz, einops and scipy."""

import torch
from boltz.model.layers.pairformer import PairformerNoSeqModule

import trinorm

device, length = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 8)
model = PairformerNoSeqModule(token_z=128, num_blocks=2).to(device).eval()
for parameter in model.parameters():
    if parameter.dim() == 2:
        torch.nn.init.normal_(parameter, std=0.05)  # in place of a checkpoint
z = torch.randn(1, length, length, 128, device=device)
mask = torch.ones(1, length, length, device=device)

with torch.no_grad(), torch.autocast(device, torch.bfloat16):
    before = model(z, mask)
    print(trinorm.patch(model))
    after = model(z, mask)
print(f"relative difference: {(after - before).norm() / before.norm():.1e}")
