"""Finds where a Hopper kernel may let a copy overwrite shared memory that it is still reading.

A barrier does not wait for a warp's loads from shared memory, and the tensor memory accelerator can overtake them.
"""

import re

from support.descriptors import successors

INSTRUCTION = r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?(\S+)(.*?);\s+/\* \w+ \*/\s+/\* 0x(\w+) \*/"
REFILLS = ("UTMALDG", "SYNCS.ARRIVE.TRANS64.A1T0")


def overtaken_reads(machine_code):
    """The addresses of copies and releases that follow a barrier at which a load was unfinished, with that load's."""
    lines = re.findall(INSTRUCTION, machine_code)
    code = {int(address, 16): (bool(condition), name, operands) for address, condition, name, operands, _ in lines}
    # An instruction's second word has the counters that it waits for, and the one that its own result signals.
    control = {int(line[0], 16): int(line[4], 16) for line in lines}
    following = {address: successors(address, *code[address]) for address in code}
    # Loads finish in order, so a state has the last that is unfinished: now, and at the last barrier.
    pending = [(address, None, None) for address in set(code) - set().union(*following.values())]
    seen, found = set(pending), set()
    while pending:
        address, load, at_barrier = pending.pop()
        (_, name, operands), awaited = code[address], control[address] >> 52 & 63
        if load is not None and (name.startswith("MEMBAR") or awaited >> (control[load] >> 46 & 7) & 1):
            load = None
        if name.startswith("LDS") and not operands.startswith(" RZ"):
            load = address
        elif name.startswith("BAR"):
            # Barrier 1 starts the specialized warps, whose loads there are of their arguments.
            at_barrier = None if operands.strip() == "0x1" else load
        elif name.startswith(REFILLS) and at_barrier is not None:
            found.add((f"{address:x}", f"{at_barrier:x}"))
        states = {(each, load, at_barrier) for each in following[address] if each in code} - seen
        seen |= states
        pending += states
    return sorted(found)
