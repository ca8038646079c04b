"""The names and shapes of a layer's weights."""

HALVES = ("attention", "transition")


def attention_shapes(width: int, inner: int) -> dict[str, tuple[int, ...]]:
    """`inner` is the width of all heads together."""
    maps = {f"{name}_weight": (inner, width) for name in ("query", "key", "value", "gate")}
    return {**maps, "query_bias": (inner,), "out_weight": (width, inner)}


def conditioned_shapes(width: int, condition: int, hidden: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for half in HALVES:
        shapes[f"{half}_condition_weight"] = (condition,)
        shapes |= {f"{half}_{name}_weight": (width, condition) for name in ("scale", "shift", "opening")}
        shapes |= {f"{half}_{name}_bias": (width,) for name in ("scale", "opening")}
    return {**shapes, "activated_weight": (hidden, width), "up_weight": (hidden, width), "down_weight": (width, hidden)}


def optional_shapes(width: int, hidden: int, pair: int, heads: int) -> dict[str, tuple[int, ...]]:
    norms = {
        f"{name}_{part}": (size,)
        for name, size in (("norm", width), ("pair_norm", pair))
        for part in ("weight", "bias")
    }
    return {**norms, "pair_weight": (heads, pair), "third_weight": (hidden, width)}


NAMES = (*attention_shapes(0, 0), *conditioned_shapes(0, 0, 0), *optional_shapes(0, 0, 0, 0))
