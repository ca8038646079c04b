"""Finds a race in Triton's pipelined loops on Hopper, which gives wrong numbers only now and then.

A load that feeds both a product and other work gets one buffer too few. The copy for a later turn then overwrites it
while the tensor cores still read it.
"""

import re
from collections import Counter

VALUE = r"%[\w.-]+"


def overwritten_operands(ttgir):
    """The buffers that a loop starts to fill while a product that reads them may still run."""
    roots, counts, ahead, running, found = {}, {}, Counter(), [], set()
    for line in ttgir.splitlines():
        result, operation, rest = re.match(rf"\s*(?:({VALUE})\S* = )?(\S*)(.*)", line).groups()
        buffers = [roots[name] for name in re.findall(VALUE, rest.partition(" : ")[0]) if name in roots]
        if operation == "ttg.local_alloc" and (shape := re.search(r"\(\) -> !ttg.memdesc<(\d+)x", rest)):
            roots[result], counts[result], ahead[result] = result, int(shape[1]), 0
        elif operation.startswith("ttg.memdesc_") and buffers:
            roots[result] = buffers[0]
        elif operation == "ttng.warp_group_dot" and "isAsync = true" in rest:
            running.append(buffers)
        elif operation == "ttng.warp_group_dot_wait":
            pending = int(re.search(r"pendings = (\d+)", rest)[1])
            running = running[-pending:] if pending else []
        elif operation == "ttg.async_copy_global_to_local":
            # All but the last of a buffer's copies come before its loop.
            ahead[buffer := buffers[0]] += 1
            if ahead[buffer] > counts[buffer] and any(buffer in operands for operands in running):
                found.add(buffer)
    return sorted(found)
