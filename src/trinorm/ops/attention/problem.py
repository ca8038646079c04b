"""What attention's kernels are given. Tensors are `[batch, row, head, position, channel]`, with any strides."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from trinorm.runtime.sizes import next_power_of_two

# Vectors with an entry for each key or query are padded to a multiple of this, so that no kernel needs a mask for them.
PADDING = 128
WIDEST_HEAD = 128
# From this many rows on, a copy of their bias costs little beside the reads that it speeds up.
MANY_ROWS = 8


class Keys(NamedTuple):
    """A mask, as the kernels read it."""

    bias: Tensor  # [batch, row, padded keys]: what is added to each key's logits. Padding has -inf
    # [batch, row, 4]: the start and the stop of the first run of keys with a bias of zero, which need no mask; and the
    # end and the number of the kept keys
    spans: Tensor
    is_binary: bool  # whether the bias holds only 0 and -inf


@dataclass(frozen=True)
class Key:
    """Of every tunable kernel."""

    arithmetic: str
    head_size: int  # padded
    wide_bias: bool
    few_queries: bool  # up to 32, as in windows over atoms

    @property
    def is_narrow(self) -> bool:
        """Whether a head takes at most 64 bytes. The exponentials and the bias then cost more than the products."""
        return self.head_size <= 32 and self.arithmetic in ("bfloat16", "float16")


class Problem(NamedTuple):
    q: Tensor  # q, k and v are operands of the arithmetic already
    k: Tensor
    v: Tensor
    bias: Tensor  # [batch, head, query, key]. It may have more keys than k, which are finite
    keys: Keys
    scale: float
    arithmetic: str

    @property
    def padded_head_size(self) -> int:
        return max(16, next_power_of_two(self.q.shape[4]))

    @property
    def statistics_shape(self) -> tuple[int, ...]:
        """For each query: a logit whose weight is one, which need not be the largest, and the sum of its weights."""
        return (*self.q.shape[:3], 2, self.q.shape[3])

    @property
    def key(self) -> Key:
        return Key(self.arithmetic, self.padded_head_size, self.bias.itemsize > 2, self.q.shape[3] <= 32)


class Upstream(NamedTuple):
    """What the backward kernels need of the forward pass and of the output's gradient."""

    gradient: Tensor  # as an operand
    vectors: Tensor  # [batch, row, head, 2, padded queries]: the logarithm of the sum of weights, and gradient · output
    spread: Tensor  # [batch, row, head, channel]: what each value in the mean gets from queries without weights


def has_aligned_rows(bias: Tensor) -> bool:
    """Whether its rows are contiguous multiples of 16 entries, which are the quickest to read."""
    steps = [step for size, step in zip(bias.shape[:3], bias.stride(), strict=False) if size > 1]
    return bias.stride(3) == 1 and all(n and n % 16 == 0 for n in (*steps, bias.shape[3])) and bias.data_ptr() % 16 == 0
