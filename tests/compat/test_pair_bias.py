"""cuEquivariance's `attention_pair_bias`."""

import pytest
import torch
import torch.nn.functional as F
from support.attention import on_kernels
from support.patching import assert_same

from trinorm import compat
from trinorm.runtime.plan.launch import recording

BATCH, SAMPLES, LENGTH, WIDTH, HEADS, PAIR = 2, 2, 5, 12, 2, 6
USUAL = "w_ln_a b_ln_a w_proj_q b_proj_q w_proj_k w_proj_v w_proj_g w_proj_o w_proj_z w_ln_z b_ln_z"


def drawn(names, device, inner=16):
    def shape(name):
        kind, layer, what = name.split("_")
        inputs = {"a": WIDTH, "z": PAIR}.get(what, inner) if layer == "ln" else {"o": inner, "z": PAIR}.get(what, WIDTH)
        outputs = {"o": WIDTH, "z": HEADS}.get(what, inner)
        return (inputs,) if layer == "ln" else (outputs, inputs) if kind == "w" else (outputs,)

    tensors = {name: torch.randn(shape(name)) * shape(name)[-1] ** -0.5 for name in names.split()}
    tensors |= {"single_repr": torch.randn(BATCH * SAMPLES, LENGTH, WIDTH)}
    tensors |= {"pair_repr": torch.randn(BATCH, LENGTH, LENGTH, PAIR)}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def ours(tensors, mask, **options):
    return compat.attention_pair_bias(**{"b_ln_a": None, **tensors}, mask=mask, num_heads=HEADS, **options)


def formula(tensors, mask, inf=1e6, attn_scale=None, norm_kind="layer_norm"):
    get = {name: tensor.double() for name, tensor in tensors.items()}.get

    def norm(x, what):
        x = x - x.mean(-1, keepdim=True) * (norm_kind == "layer_norm")
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * get(f"w_ln_{what}", 1) + get(f"b_ln_{what}", 0)

    def linear(x, what):
        y = F.linear(x, get(f"w_proj_{what}"), get(f"b_proj_{what}"))
        return norm(y, what) if what in "qk" and {f"w_ln_{what}", f"b_ln_{what}"} & tensors.keys() else y

    z, bias = norm(get("single_repr"), "a"), linear(norm(get("pair_repr"), "z"), "z").permute(0, 3, 1, 2)
    q, k, v = (linear(z, what).unflatten(2, (HEADS, -1)).transpose(1, 2) for what in "qkv")
    logits = q @ k.mT * (attn_scale or q.shape[3] ** -0.5) + bias.repeat_interleave(SAMPLES, 0)
    if mask is not None:
        logits = logits - inf * (1 - mask.double().repeat_interleave(len(z) // len(mask), 0))[:, None, None]
    return linear(linear(z, "g").sigmoid() * (logits.softmax(3) @ v).transpose(1, 2).flatten(2), "o"), bias


def keeping(rows, device):
    return (torch.arange(LENGTH, device=device) != torch.arange(rows, device=device)[:, None]).float()


@pytest.mark.parametrize("more", ["", "b_proj_o b_proj_z"])
def test_the_usual_call_is_one_operation_and_its_bias_can_be_given_back(more, device):
    tensors, mask = drawn(f"{USUAL} {more}", device), keeping(BATCH * SAMPLES, device)
    mask[1] = 0
    expected, expected_bias = (each.float() for each in formula(tensors, mask))
    with recording() as records:
        y, nothing = ours(tensors, mask)
    assert nothing is None and "pair_bias_kernel" in {launch.name for launch, _ in records}
    bias = ours(tensors, mask, return_z_proj=True)[1]
    again = ours(tensors | {"pair_repr": bias, "w_proj_z": None}, mask, is_cached_z_proj=True)[0]
    torch.testing.assert_close((y, bias, again), (expected, expected_bias, expected))


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (USUAL, {}),
        (USUAL.replace("w_ln_z", ""), {}),
        (f"{USUAL} b_proj_k b_proj_v b_proj_g b_proj_o w_ln_q b_ln_k", {}),
        (USUAL, {"inf": 2.0, "attn_scale": 0.7}),
        (USUAL.replace("b_ln_a", "").replace("b_ln_z", "w_ln_k"), {"norm_kind": "rms_norm"}),
    ],
    ids=["usual", "no weight in the pairs' norm", "biases and norms", "inf and scale", "rms"],
)
def test_results_and_gradients(names, options, device):
    tensors = {name: tensor.requires_grad_() for name, tensor in drawn(names, device).items()}
    with on_kernels():
        results = [function(tensors, keeping(BATCH, device), **options)[0].float() for function in (ours, formula)]
    gradients = [torch.autograd.grad(y.sin().sum(), list(tensors.values())) for y in results]
    assert_same(*({"y": y, **dict(zip(tensors, its, strict=True))} for y, its in zip(results, gradients, strict=True)))


@pytest.mark.parametrize("inner", [16, 2 * 130])
def test_under_autocast_and_with_wide_heads(inner, device):
    tensors = drawn(USUAL, device, inner)
    with torch.autocast(device.type, torch.bfloat16):
        results = ours(tensors, None, return_z_proj=True)
    for result, expected in zip(results, formula(tensors, None), strict=True):
        assert_same(result, expected.bfloat16(), 2**-6)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"w_proj_z": None}, "w_proj_z is None"),
        ({"norm_kind": "rms_norm"}, "a norm has a bias"),
        ({"norm_kind": "rms"}, "norm_kind is 'rms'"),
        ({"is_cached_z_proj": True}, "pair_repr has shape"),
        ({"pair_repr": torch.zeros(3, LENGTH, LENGTH, PAIR)}, "where B divides 4"),
        ({"mask": torch.ones(3, LENGTH)}, r"mask has shape \(3, 5\)"),
    ],
)
def test_bad_arguments_are_named(changed, cause):
    with pytest.raises(ValueError, match=cause):
        compat.attention_pair_bias(**drawn(USUAL, "cpu") | {"mask": None, "num_heads": HEADS} | changed)
