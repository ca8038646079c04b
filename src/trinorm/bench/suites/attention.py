"""Attention: its core, and the whole of Boltz's module. Both have 4 heads of 32."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import trinorm
from trinorm.bench.case import PORTABLE, Call, Case, Contest, Draw, Scale, Suite, on_portable_kernels, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.suites.update_definition import sampled_lines
from trinorm.bench.summaries import error_beside

Named = Mapping[str, Tensor]

_HEADS, _HEAD_SIZE, _WIDTH = 4, 32, 128
_LOW_MEMORY = "trinorm low"
# The float64 gradients are added up over blocks of this many rows.
_BLOCK = 32
# Boltz's name for each of our layers.
_BOLTZ = {"norm": "layer_norm", "pair": "linear"} | {
    name: f"mha.linear_{name[0]}" for name in ("query", "key", "value", "gate", "out")
}


def _ramp(bias: Tensor) -> Tensor:
    """From -1 at the first key to 1 at the last."""
    return torch.linspace(-1, 1, bias.shape[-1], device=bias.device)


def _late_key(bias: Tensor) -> Tensor:
    """Picks one key of the second half, and for neighbouring queries ones that are far apart."""
    query, key = (torch.arange(size, device=bias.device) for size in bias.shape[-2:])
    return key == len(key) - 1 - query[:, None] * 67 % (len(key) // 2)


# From an ordinary q, k and bias to a q and a bias that give logits like a trained model's, of up to ±200.
PATTERNS: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "logits × 30": lambda q, k, bias: (q * 30, bias),
    "offset of 150": lambda q, k, bias: (q, bias + 150),
    "rising by 400": lambda q, k, bias: (q, (bias + 200 * _ramp(bias)).to(bias.dtype)),
    "one late key": lambda q, k, bias: (q, bias + 200 * _late_key(bias)),
    "bias swings by 55": lambda q, k, bias: (q, (bias + 27.5 * (9 * _ramp(bias)).sin()).to(bias.dtype)),
    "own key leads by 100": lambda q, k, bias: (q + 30 * k[..., -q.shape[-2] :, :], bias),
}


def _mask(length: int, draw: Draw, kind: str = "padding") -> Tensor:
    """One token in a hundred is padding, which leaves no whole tile of keys to skip at these lengths."""
    if kind == "scattered":
        return draw.integers(16, 1, length, length) > 0
    if kind == "leading":
        return (torch.arange(length, device=draw.device) >= length // 8).repeat(1, length, 1)
    is_token = torch.arange(length, device=draw.device) < length - length // 100
    return (is_token[:, None] & is_token)[None]


def _formula(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return (q @ k.mT * _HEAD_SIZE**-0.5 + bias).masked_fill(~mask, -1e9).softmax(-1) @ v


def _step(forward: Callable[..., Tensor], tensors: Named, upstream: Tensor | None) -> Call:
    """A call that gives the result, and with an upstream gradient every tensor's gradient too."""
    leaves = {name: tensor.detach().requires_grad_(upstream is not None) for name, tensor in tensors.items()}

    def call() -> Named:
        y = forward(**leaves)
        gradients = () if upstream is None else torch.autograd.grad(y, list(leaves.values()), upstream)
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=False))}

    return call


class _Core(NamedTuple):
    length: int
    training: bool = False
    dtype: torch.dtype = torch.bfloat16
    wide_bias: bool = False
    mask_kind: str = "padding"
    pattern: str | None = None
    portable: bool = False

    @property
    def case(self) -> Case:
        kind = "core, training" if self.training else "core"
        notes = ["tf32" * (self.dtype == torch.float32), "fp32 bias" * self.wide_bias, self.pattern]
        shown = [note for note in (*notes, f"{self.mask_kind} mask" * (self.mask_kind != "padding")) if note]
        name = ", ".join([f"{kind} N={self.length}", *shown])
        return Case(name, lambda device: _core(device, *self), point=None if shown else (kind, self.length))


def _core(
    device: torch.device,
    length: int,
    training: bool,
    dtype: torch.dtype,
    wide_bias: bool,
    mask_kind: str,
    pattern: str | None,
    portable: bool,
) -> Contest:
    draw, shape = Draw(device), (1, length, _HEADS, length, _HEAD_SIZE)
    tensors = {name: draw.normal(*shape, dtype=dtype) for name in "qkv"}
    tensors["bias"] = draw.normal(1, 1, _HEADS, length, length, dtype=torch.float32 if wide_bias else dtype)
    if pattern:
        tensors["q"], tensors["bias"] = PATTERNS[pattern](tensors["q"], tensors["k"], tensors["bias"])
    mask = _mask(length, draw, mask_kind)[:, :, None, None]
    upstream = draw.normal(*shape, dtype=dtype) if training else None
    # Libraries differ in the rows that are padding, so those are not judged and pass no gradient back.
    has_keys = mask.flatten(2).any(2)[0]
    rows = sampled_lines(int(has_keys.sum()), device, seed=1)
    if upstream is not None:
        upstream[:, ~has_keys] = 0

    def exact_in(rows: Any) -> Named:
        wide = {name: (tensor if name == "bias" else tensor[:, rows]).double() for name, tensor in tensors.items()}
        own = None if upstream is None else upstream[:, rows].double()
        return _step(partial(_formula, mask=mask[:, rows]), wide, own)()  # type: ignore[no-any-return]

    exact: dict[str, Any] = dict(exact_in(rows))
    if training:
        exact["bias"] = sum(exact_in(slice(start, start + _BLOCK))["bias"] for start in range(0, length, _BLOCK))

    def contender(name: str) -> Call:
        forward: Callable[..., Tensor] = _formula if name == "eager" else trinorm.biased_attention
        if name == "cuEquivariance":
            from cuequivariance_torch import triangle_attention as forward  # type: ignore[no-redef]
        call = tf32(True)(_step(partial(forward, mask=mask), tensors, upstream))
        return on_portable_kernels(call) if name == PORTABLE else call

    def cudnn() -> Call:
        """It takes one bias, so it gets the padding in that beforehand."""
        q, k, v, bias = (tensor[0] for tensor in tensors.values())
        bias = bias.masked_fill(~mask[0, 0], -torch.inf)
        return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(
            lambda: {"y": F.scaled_dot_product_attention(q, k, v, bias)[None]}
        )

    def bioir() -> Call:
        """It takes the heads after the positions, and the number of keys in place of a mask."""
        from bionemo_ir._torch.attention_backend.triangle_attention.heuristic import HeuristicTriangleAttention

        q, k, v = (tensors[name].transpose(2, 3).flatten(3) for name in "qkv")
        biases = [mask[:, :1].sum(-1, dtype=torch.int32).view(1, 1).repeat(1, length), tensors["bias"][0]]
        attend = HeuristicTriangleAttention(0, _HEADS, _HEAD_SIZE).forward
        return lambda: {"y": attend(q, k, v, biases=biases).reshape(1, length, length, _HEADS, -1).transpose(2, 3)}

    names = ["trinorm", *[PORTABLE] * portable, "cuEquivariance" if device.type == "cuda" else "eager"]
    contenders = {name: partial(contender, name) for name in names}
    is_plain = not training and mask_kind == "padding" and tensors["bias"].dtype == torch.bfloat16
    return Contest(
        {**contenders, **({"cuDNN": cudnn, "BioIR": bioir} if is_plain else {})},
        lambda got: {
            name: relative_error(got[name] if name == "bias" else got[name][:, rows], exact[name]) for name in exact
        },
        # In TF32 too, where cuEquivariance is no more exact than that. The summary compares the errors.
        3e-2,
    )


def _module_rows(rows: Any, mask: Tensor, z: Tensor, bias: Tensor, **weights: Tensor) -> Tensor:
    z = z[:, rows]
    q, k, v = (
        F.linear(z, weights[f"{name}_weight"]).unflatten(-1, (_HEADS, -1)).transpose(2, 3)
        for name in ("query", "key", "value")
    )
    attended = _formula(q, k, v, bias, mask[:, rows, None, None]).transpose(2, 3).flatten(3)
    return F.linear(F.linear(z, weights["gate_weight"]).sigmoid() * attended, weights["out_weight"])


def _exact_module(tensors: Named, mask: Tensor, upstream: Tensor | None, rows: Tensor) -> Named:
    """For the starting node: these rows of the result, and all of each gradient."""
    leaves = {name: tensor.double().requires_grad_(upstream is not None) for name, tensor in tensors.items()}
    z = F.layer_norm(leaves["x"], (_WIDTH,), leaves["norm_weight"], leaves["norm_bias"])
    shared = {"z": z, "bias": F.linear(z, leaves["pair_weight"]).movedim(3, 1)[:, None]}
    held = {name: tensor.detach().requires_grad_(upstream is not None) for name, tensor in shared.items()}
    y = _module_rows(rows, mask, **held, **leaves).detach()
    if upstream is None:
        return {"y": y}
    for block in (slice(start, start + _BLOCK) for start in range(0, z.shape[1], _BLOCK)):
        _module_rows(block, mask, **held, **leaves).backward(upstream[:, block].double())
    torch.autograd.backward(list(shared.values()), [tensor.grad for tensor in held.values()])  # type: ignore[misc]
    return {"y": y, **{name: leaf.grad for name, leaf in leaves.items()}}  # type: ignore[misc]


def _module(device: torch.device, length: int, training: bool, node: str, low_memory: bool, gain: int) -> Contest:
    draw = Draw(device)
    tensors = {
        f"{name}_weight": draw.normal(_HEADS if name == "pair" else _WIDTH, _WIDTH) / _WIDTH**0.5 for name in _BOLTZ
    }
    tensors["query_weight"] *= gain
    tensors |= {"norm_weight": 1 + 0.1 * draw.normal(_WIDTH), "norm_bias": 0.1 * draw.normal(_WIDTH)}
    tensors["x"], mask = draw.normal(1, length, length, _WIDTH), _mask(length, draw)
    upstream = (draw.normal(*tensors["x"].shape) * mask[..., None]).bfloat16() if training else None
    rows = sampled_lines(int(mask[0, 0].sum()), device, seed=1)

    def as_starting(named: Mapping[str, Any]) -> dict[str, Any]:
        is_turned = {name for name, each in named.items() if node == "ending" and each is not None and each.dim() == 4}
        return {name: each.transpose(1, 2) if name in is_turned else each for name, each in named.items()}

    exact = _exact_module(as_starting(tensors), mask, as_starting({"y": upstream})["y"], rows)

    def ours(memory: str | None) -> Callable[..., Tensor]:
        return lambda x, **weights: trinorm.triangle_attention(
            x, trinorm.TriangleAttentionWeights(**weights), mask, node=node, memory=memory
        )

    def boltz() -> Callable[..., Tensor]:
        from boltz.model.layers.triangular_attention.attention import TriangleAttention

        with torch.random.fork_rng([]):
            module = TriangleAttention(_WIDTH, _HEAD_SIZE, _HEADS, starting=node == "starting")
        float_mask = mask.float()

        def forward(x: Tensor, **weights: Tensor) -> Any:
            theirs = {
                "{}.{}".format(_BOLTZ[name.split("_")[0]], name.split("_")[1]): each for name, each in weights.items()
            }
            return torch.func.functional_call(module, theirs, (x, float_mask), {"use_kernels": True}, strict=True)

        return forward

    def contender(forward: Callable[[], Callable[..., Tensor]]) -> Call:
        return _step(torch.autocast(device.type, torch.bfloat16)(forward()), tensors, upstream)

    def errors(got: Named) -> dict[str, float]:
        got = as_starting(got)
        return {name: relative_error(got[name][:, rows] if name == "y" else got[name], exact[name]) for name in exact}

    forwards: dict[str, Any] = {
        "trinorm": partial(ours, None),
        **({_LOW_MEMORY: partial(ours, "low")} if low_memory else {}),
    }
    return Contest(
        {name: partial(contender, each) for name, each in {**forwards, "cuEquivariance": boltz}.items()},
        errors,
        # Rounding q and k to bf16 shifts large logits by tenths, in any library.
        3e-2 if gain == 1 else 1e-1,
    )


def _module_case(length: int, training: bool, node: str = "starting", low_memory: bool = False, gain: int = 1) -> Case:
    name = f"module{', training' * training} N={length}, {node}{f', logits × {gain}' * (gain != 1)}"
    build = partial(_module, length=length, training=training, node=node, low_memory=low_memory, gain=gain)
    return Case(name, build, pair_tensor=4 * _WIDTH * length**2)


def _cases(scale: Scale) -> Iterator[Case]:
    if scale != "full":
        length = 12 if scale == "tiny" else 384
        yield from (_Core(length, training).case for training in (False, True))
        yield _Core(length, pattern="logits × 30").case
        yield from (_module_case(length, training, "ending") for training in (False, True))
        return
    for training, lengths in ((False, (384, 650, 768, 1001, 1024, 2048)), (True, (384, 768, 1001, 1024))):
        yield from (_Core(length, training, portable=length == 1024).case for length in lengths)
        yield _Core(1024, training, wide_bias=True, portable=True).case
        yield from (_Core(1024, training, mask_kind=kind, portable=True).case for kind in ("scattered", "leading"))
        # Where one key has all the weight, the logits' gradients are zero, and have no relative error to judge.
        patterns = [pattern for pattern in PATTERNS if not training or " key" not in pattern]
        yield from (_Core(1024, training, pattern=pattern, portable=True).case for pattern in patterns)
    yield _Core(768, dtype=torch.float32).case
    for training in (False, True):
        for length in (384, 1024):
            yield _module_case(length, training, "starting", low_memory=length == 1024)
            yield _module_case(length, training, "ending")
    yield _module_case(1024, False, gain=30)


SUITE = Suite("Triangle attention", _cases, partial(error_beside, "cuEquivariance"))
