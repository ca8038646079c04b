"""Prints, for each of some lengths, the kernels that it needs beyond those of three others. It compiles nothing."""

import itertools
import json

import torch

from support.targets import TARGETS
from trinorm.ops.attention import cases as attention
from trinorm.ops.denoiser import cases as denoiser
from trinorm.ops.diffusion_transformer import cases as diffusion
from trinorm.ops.norm import cases as norm
from trinorm.ops.outer_product_mean import cases as outer_product
from trinorm.ops.pair_bias_attention import cases as pair_bias_attention
from trinorm.ops.pair_weighted_average import cases as averaging
from trinorm.ops.registry import OPERATIONS
from trinorm.ops.transition import cases as transition
from trinorm.ops.triangle_attention import cases as triangle_attention
from trinorm.ops.triangle_multiply import cases as triangle_multiply
from trinorm.runtime.operation import Case, blank
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.tuning.buckets import plans_of

BF16, FP32 = torch.bfloat16, torch.float32


def prediction(n):
    """The calls that a patched Boltz-2 makes, by operation."""
    for width in (128, 64):
        for direction in ("outgoing", "incoming"):
            update = triangle_multiply._call(
                n, (width, width), FP32, autocast=BF16, direction=direction, add_input=True
            )
            yield "triangle_multiply", update
        inputs = triangle_attention._inputs(n, (width, 4, 128), FP32) | {"mask": blank((1, n, n), FP32)}
        for node in ("starting", "ending"):
            yield "triangle_attention", Case(inputs, triangle_attention._settings(node, add_input=True), autocast=BF16)
    for rows, width in ((n * n, 128), (n * n, 64), (500 * n, 64)):
        yield "transition", transition.case(rows, (width, 4 * width, width), FP32, autocast=BF16, add_input=True)
        yield "norm", norm._call("layer_norm", (rows, width), FP32)
    for width, hidden in ((384, 1536), (768, 1536)):
        yield "transition", transition.case(n, (width, hidden, width), FP32, precision="ieee")
        yield "norm", norm._call("layer_norm", (n, width), FP32)
    outer = outer_product.inputs_for((1, 500, n), (64, 32, 128), FP32, mask=torch.int64, residual=True)
    yield "outer_product_mean", Case(outer, outer_product.settings(), autocast=BF16)
    mixed = averaging.inputs_for((1, 500, n), (64, 128, 8, 256), FP32, mask=FP32)
    yield "pair_weighted_average", Case(mixed, averaging.settings(mask_penalty=1e6, add_input=True), autocast=BF16)
    of_pairs = {"pair": 128, "optional": ("pair_norm_weight", "pair_weight")}
    yield "pair_bias_attention", pair_bias_attention.case((1, n), 384, 16, **of_pairs, precision="ieee")
    yield "denoiser", denoiser.case((1, 1, n, -(-n // 4) * 32), precision="ieee")
    yield "diffusion_transformer", diffusion.case((n // 4, 32), 128, 4, 128, keys=128, precision="ieee")


def others(n):
    """Layouts of attention and passes of the transition that a prediction does not reach."""
    weights = triangle_attention._inputs(n, (128, 4, 128), FP32) | {"update_scale": blank((1, 1, n, 1), FP32)}
    settings = triangle_attention._settings("ending", transpose_bias=True, add_input=True)
    yield "triangle_attention", Case(weights, settings, autocast=BF16)
    yield "biased_attention", Case(attention._inputs((n, n, n), 32, BF16, FP32), (None, None, False))
    samples = dict.fromkeys("qkv", blank((5, n, 16, 24), FP32).transpose(1, 2))
    samples["bias"] = blank((1, n, n, 384), FP32)[..., 16:32].movedim(3, 1)
    yield "biased_attention", Case(samples, (None, "ieee", False))
    for rows, width in ((n * n, 128), (n * n, 256), (500 * n, 64), (n, 384)):
        case = transition.case(rows, (width, 4 * width, width), BF16, mask=torch.bool)
        yield from (("transition", case, is_backward) for is_backward in (False, True))


def variants(calls, backends, *lengths):
    """On the best back end, or with None on all."""
    operations = {operation.name: operation for operation in OPERATIONS}
    passes = [RandomPass(operations[name], case, any(back)) for n in lengths for name, case, *back in calls(n)]
    plans = [plan for each in passes for plan in itertools.islice(plans_of(each, TARGETS["sm_90"]), backends)]
    return {launch.variant: launch.name for plan in plans for launch in plan.launches}


def additions(calls, backends, lengths):
    known = variants(calls, backends, 384, 517, 1024)
    added = {n: [name for key, name in variants(calls, backends, n).items() if key not in known] for n in lengths}
    return {"known": len(known), "added": added}


if __name__ == "__main__":
    whole = additions(prediction, 1, (200, 256, 301, 400, 512, 640, 768, 1001, 1280, 1500))
    print(json.dumps([whole, additions(others, None, (200, 202, 257, 512, 1001, 1499))]))
