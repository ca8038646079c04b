"""Moves the Mersenne Twisters of torch and NumPy past millions of numbers, without drawing them.

Each bit of the generator's words follows one linear recurrence over GF(2). So the words `n` places on are a sum of the
next few thousand, chosen by `t**n` modulo that recurrence's polynomial. An int stands for a polynomial, a bit a term.
"""

import functools
import operator
from typing import Any

import numpy as np
import torch

_WORDS, _MIDDLE, _TWIST, _DEGREE = 624, 397, 0x9908B0DF, 19937
_TORCHS_WORDS = slice(3, 3 + _WORDS)  # in its state, as 64-bit integers


def are_known() -> bool:
    """Whether these generators are the ones in use. Neither library promises it."""
    drawing, skipping = torch.Generator(), torch.Generator()
    torch.empty(3 * _WORDS + 1, dtype=torch.float32, device="cpu").uniform_(generator=drawing)
    skip_torch(3 * _WORDS + 1, skipping)
    is_numpys = np.random.get_state(legacy=False)["bit_generator"] == "MT19937"
    return is_numpys and torch.equal(drawing.get_state(), skipping.get_state())


def skip_torch(count: int, generator: torch.Generator = torch.default_generator) -> None:
    """As if it had filled this many fp32 values uniformly."""
    blocks, rest = divmod(count, _WORDS)
    state = generator.get_state()
    words = state.view(torch.int64)[_TORCHS_WORDS].numpy()
    words[:] = _twisted(words, blocks)
    torch.empty(rest, dtype=torch.float32, device="cpu").uniform_(generator=generator.set_state(state))


def skip_numpy(count: int) -> None:
    """As if `numpy.random` had drawn this many uniform doubles, which take two words each."""
    blocks, rest = divmod(count, _WORDS // 2)
    name, words, *others = np.random.get_state()
    np.random.set_state((name, _twisted(words, blocks), *others))  # type: ignore[arg-type]
    np.random.random(rest)


def _twisted(words: Any, blocks: int) -> Any:
    if not blocks:
        return words
    twister, following = np.random.MT19937(), []
    twister.state = {"bit_generator": "MT19937", "state": {"key": words.astype(np.uint32), "pos": _WORDS}}
    for _ in range(_DEGREE // _WORDS + 2):
        twister.random_raw(_WORDS)
        following.append(twister.state["state"]["key"])
    windows = np.lib.stride_tricks.sliding_window_view(np.concatenate(following), _WORDS)
    return np.bitwise_xor.reduce(windows[_exponents(_power_of_t(_WORDS * (blocks - 1)))])


def _power_of_t(exponent: int) -> int:
    power, lower_terms = 1, _exponents(_polynomial())[:-1]
    for bit in f"{exponent:b}":
        # Squaring doubles each term's exponent.
        power = int(f"{power:b}", 4) << int(bit)
        while excess := power >> _DEGREE:
            power ^= functools.reduce(operator.xor, [excess << each for each in lower_terms], excess << _DEGREE)
    return power


def _polynomial() -> int:
    polynomial = 1
    for bit in range(32):
        polynomial = ((polynomial << _WORDS) ^ (polynomial << _MIDDLE)) >> (bit < 31) ^ (_TWIST >> bit & 1)
    return polynomial


def _exponents(polynomial: int) -> list[int]:
    return [exponent for exponent, bit in enumerate(reversed(f"{polynomial:b}")) if bit == "1"]
