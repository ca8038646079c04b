"""Repairs to Triton's interpreter. Import after setting TRITON_INTERPRET=1.

Unrepaired, it truncates fp32 to bf16, returns garbage for bf16 arithmetic and tl.dot, rounds tl.fma twice, and (up to
3.6, with NumPy 2.4) fails on loops with run-time bounds. Private API; tried on Triton 3.3.1, 3.6.0 and 3.9.0.
tl.sum over raw bf16 is still wrong: upcast first.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder = interpreter.InterpreterBuilder
_cast, _binary, _dot = Builder.cast_impl, Builder.binary_op, Builder.create_dot
_patch_tensor = interpreter._patch_lang_tensor


def widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    data = torch.from_numpy(np.array(handle.data)).view(torch.bfloat16).float().numpy()
    return interpreter.TensorHandle(data, tl.float32)


def narrow(data):
    rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def cast(self, source, dtype, rounding=None):
    source = widen(source)
    return narrow(source.data) if dtype.scalar == tl.bfloat16 else _cast(self, source, dtype)


def binary(self, a, b, op):
    if a.dtype.scalar != tl.bfloat16:
        return _binary(self, a, b, op)
    out = op(widen(a).data, widen(b).data)
    return interpreter.TensorHandle(out, tl.int1) if out.dtype == bool else narrow(out)


def fma(self, x, y, z):
    """Rounded once, as on a card."""
    with np.errstate(over="ignore"):
        return interpreter.TensorHandle(
            (x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
        )


def patch_tensor(tensor, *scope):
    """Triton 3.3 passes no scope, and never undoes its patches."""
    _patch_tensor(tensor, *scope)
    set_attr = scope[0].set_attr if scope else setattr
    set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


Builder.cast_impl = Builder.create_fp_to_fp = cast
Builder.binary_op, Builder.create_fma = binary, fma
Builder.create_dot = lambda self, a, b, *rest: _dot(self, widen(a), widen(b), *rest)
Builder.get_bf16 = lambda self, value: narrow([value])
interpreter._patch_lang_tensor = patch_tensor

_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched_modules = set()


def patch_language_once(function):
    """The interpreter patches the language again at each call of a jit helper, which takes half of its time."""
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        return _patch_language(function)


def launch(self, *arguments, **keywords):
    _patched_modules.clear()
    return _launch(self, *arguments, **keywords)


interpreter._patch_lang = patch_language_once
interpreter.GridExecutor.__call__ = launch
