"""Compiles a sample of every kernel's launches for one target, and prints a line of JSON for each.

Usage: python -m support.compile_sample ARCH SEED. Each target and seed draws another sample, so that together they
cover many variants in the time that one could.
"""

import json
import random
import re
import sys

import torch
import triton

from support.barriers import exposed_barriers
from support.descriptors import unset_descriptors
from support.pipelines import overwritten_operands
from support.readers import overtaken_reads
from support.targets import TARGETS, cuobjdump, spilled_bytes
from trinorm.blocks.triton import digest
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.operation import blank
from trinorm.runtime.plan.launch import Launch
from trinorm.tuning.buckets import both_passes, plans_of, usual_passes
from trinorm.tuning.compile_worker import CompileOnlyDriver

TUNED_ARCH = "sm_90"
COPIES = {"loads": "UTMALDG", "stores": "UTMASTG"}
# Where shared memory runs out first, and where no load is aligned.
AWKWARD = (([1024], torch.float32), ([1024], torch.bfloat16), ([50], torch.float16))


def variants(passes, facts):
    """Each kernel's different launches."""
    kernels = {}
    for launch in (launch for each in passes for plan in plans_of(each, facts) for launch in plan.launches):
        kernels.setdefault(f"{launch.kernel.fn.__module__}.{launch.name}", {})[launch.variant] = launch
    return {name: list(launches.values()) for name, launches in kernels.items()}


def checksum(facts):
    """`patch` launches it outside any plan, so no operation's case reaches it."""
    pieces, sums = blank((3, 2), torch.int64), blank((3,), torch.int64)
    return Launch(digest.digest_kernel, (len(pieces),), facts, pieces, sums, **digest.SETTINGS)


def sample(facts, chance):
    """Each launch with its kernel's name, and whether it must not spill."""
    cases = [(operation, case) for operation in OPERATIONS for case in operation.cases.examples(True)]
    unusual = variants(both_passes(cases) + usual_passes(OPERATIONS, *chance.choice(AWKWARD)), facts)
    usual = variants(usual_passes(OPERATIONS), facts) if facts.arch == TUNED_ARCH else {}
    for name, launches in usual.items():
        yield name, chance.choice(launches), True
    for name, launches in unusual.items():
        # The other targets cover the unusual forms of the portable kernels.
        if name not in usual or ".hopper." in name:
            yield name, chance.choice(launches), False
        # The passes for tensor memory reject code that other targets accept, so no draw may spare the plainest call.
        if facts.has_tensor_memory:
            yield name, launches[0], False
    # This release's passes for tensor memory reject, or find no room for, attention kernels that suit other targets.
    if facts.has_tensor_memory and triton.__version__.startswith("3.6."):
        attention = both_passes([each for each in cases if each[0].name == "biased_attention"])
        for name, launches in variants(attention, facts).items():
            yield from ((name, launch, False) for launch in launches)
    if hinted := [(name, each) for name, launches in usual.items() for each in launches if each.evict_first]:
        yield *chance.choice(hinted), True
    yield f"{digest.__name__}.digest_kernel", checksum(facts), facts.arch == TUNED_ARCH


def main(arch, seed):
    facts = TARGETS[arch]
    triton.runtime.driver.set_active(CompileOnlyDriver(facts))
    print(json.dumps({"triton": triton.__version__}))
    for name, launch, must_not_spill in sample(facts, random.Random(f"{seed} {arch}")):
        report = {"kernel": name, "settings": str(launch.settings)}
        try:
            compiled = launch.compile()
        except Exception as error:
            while error.__cause__:
                error = error.__cause__
            report["error"] = f"{type(error).__name__}: {str(error)[-1000:]}"
        else:
            report |= {"shared": compiled.metadata.shared, "spilled": spilled_bytes(compiled) if must_not_spill else 0}
            report["tensor_memory"] = getattr(compiled.metadata, "tmem_size", 0) or 0
            code = cuobjdump(compiled, "-sass") if arch == TUNED_ARCH else ""
            report["unset"] = unset_descriptors(code) if code else []
            report["overwritten"] = overwritten_operands(compiled.asm["ttgir"]) if code else []
            if ".hopper." in name:
                report["overtaken"] = overtaken_reads(code)
                report["exposed"] = exposed_barriers(compiled.asm["ttgir"])
                # A copy with a cache policy names it as a further descriptor.
                found = [kind for kind, copy in COPIES.items() if re.search(rf"{copy}.*desc\[", code)]
                report["hints"] = {"asked": sorted(launch.evict_first), "found": found}
        print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
