"""Facts about the device that a tensor lives on."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DeviceFacts:
    """All that plans and tuning tables may know about a device."""

    device: torch.device
    name: str
    arch: str  # "sm_90", "gfx942", or torch's device type where it is no GPU
    sm_count: int
    shared_memory: int  # bytes that one block may use
    memory: int  # bytes
    bandwidth: int  # GB/s on paper; 0 where torch does not report the memory clock

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90; 0 for any other device."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_ampere_products(self) -> bool:
        """Whether it is an NVIDIA card from before Hopper, whose products take their operands from registers."""
        return 0 < self.capability < 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether products are summed outside the registers, as on Blackwell's data-centre cards."""
        return self.capability // 10 in (10, 11)

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        return self.capability > 0 or self.is_amd

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32


def indexed(device: torch.device) -> torch.device:
    """Plain "cuda" is the current GPU, but equals no tensor's device."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def device_facts(device: torch.device) -> DeviceFacts:
    return _read_facts(indexed(device))


@functools.cache
def _read_facts(device: torch.device) -> DeviceFacts:
    if device.type != "cuda":
        # Two multiprocessors keep the interpreter's grids small, and make persistent kernels loop.
        return DeviceFacts(device, device.type, device.type, 2, 1 << 20, 0, 0)
    card = torch.cuda.get_device_properties(device)
    arch = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    shared_memory = getattr(card, "shared_memory_per_block_optin", 0) or getattr(card, "shared_memory_per_block", 65536)
    bits_per_ms = 2 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0)
    return DeviceFacts(
        device, card.name, arch, card.multi_processor_count, shared_memory, card.total_memory, bits_per_ms // 8_000_000
    )
