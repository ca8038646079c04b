"""Integer arithmetic for plans, which must work where Triton is not installed."""

# A single representation has at most this many rows, too few for large tiles to fill a card.
FEW_ROWS = 2048


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def even_slices(total: int, most: int, multiple: int = 1) -> list[slice]:
    """As few as cover `total`, with `most` in each, or `multiple` if that is more. The last may end past the total."""
    count = ceil_div(total, max(most // multiple, 1) * multiple)
    step = round_up(ceil_div(total, count), multiple)
    return [slice(start, min(start + step, round_up(total, multiple))) for start in range(0, total, step)]
