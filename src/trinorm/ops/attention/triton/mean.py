"""A query whose logits are all -inf gets the mean of the kept keys' values. If no key is kept, it is that of all."""

import triton
import triton.language as tl

from trinorm.ops.attention.triton.tiles import load_tile, span_of


@triton.jit
def is_in_mean(key_bias, kept):
    """`kept` is the number of kept keys."""
    return (key_bias != -float("inf")) | (kept == 0)


@triton.jit
def keys_in_mean(kept, keys):
    return tl.where(kept == 0, keys, kept)


@triton.jit
def has_none(total):
    # For Blackwell, Triton 3.6 fails to compile a product that is reduced along one axis and then along the other.
    return tl.max((total == 0).to(tl.int32)[:, None]) > 0


@triton.jit
def mean_value(value_tiles, KeyBias, kept, keys, D: tl.constexpr):
    total = tl.zeros(value_tiles[0].shape, tl.float32)
    for start in tl.range(0, keys, total.shape[0], num_stages=3):
        counts = is_in_mean(tl.load(KeyBias + start + tl.arange(0, total.shape[0])), kept)
        total += tl.where(counts[:, None], load_tile(value_tiles, start, keys, D).to(tl.float32), 0.0)
    return tl.sum(total, 0)[None, :] / keys_in_mean(kept, keys)


@triton.jit
def averaged(out, total, value_tiles, KeyBias, Spans, line, rows, keys, D: tl.constexpr):
    """The result, from the weighted values and the sum of the weights."""
    out *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    if has_none(total):
        mean = mean_value(value_tiles, KeyBias, span_of(Spans, line, rows)[3], keys, D)
        out = tl.where((total == 0)[:, None], mean, out)
    return out
