"""Finds the products of a Hopper kernel whose descriptors may never have been set.

ptxas 12.8 can let one loop use registers that it sets only on the way into an earlier loop. That shows on a card only
with data that skips the earlier one.
"""

import re

COPIES = ("MOV", "UMOV", "R2UR", "UIADD3")


def unset_descriptors(machine_code):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ +)?(\S+)(.*?);", machine_code)
    code = {int(address, 16): (bool(condition), name, operands) for address, condition, name, operands in lines}
    following = {address: successors(address, *code[address]) for address in code}
    # Warp specialization jumps through a table, to code that nothing else leads to.
    roles = set(code) - {0} - set().union(*following.values())
    known, pending = {0: frozenset()}, [0]
    while pending:
        _, name, operands = code[address := pending.pop()]
        after = set_after(known[address], name, operands)
        for target in roles if name == "BRX" else following[address] & code.keys():
            if known.get(target) != (merged := known.get(target, after) & after):
                known[target] = merged
                pending.append(target)
    return [f"{address:x}" for address in known if not descriptors(*code[address][1:]) <= known[address]]


def successors(address, is_conditional, name, operands):
    if name.startswith("BRA"):
        target = int(re.search(r"0x(\w+)", operands)[1], 16)
        return {target, address + 16} if is_conditional or "," in operands else {target}
    return set() if name in ("EXIT", "BRX") and not is_conditional else {address + 16}


def set_after(before, name, operands):
    """The registers that are certain to hold a value after this instruction."""
    first = re.match(r"\s*(?:U?P\w+, *)?(U?R)(\d+)", operands)
    if not first or name.startswith(("UTMA", "ST")):
        return before
    count = 4 if re.search(r"\.(128|4)\b", name) else 2 if re.search(r"\.(64|2|WIDE)\b|CS2R", name) else 1
    written = {f"{first[1]}{int(first[2]) + offset}" for offset in range(count)}
    read = set(re.findall(r"U?R\d+", operands[first.end() :]))
    return before - written if name.split(".")[0] in COPIES and not read <= before else before | written


def descriptors(name, operands):
    """Two registers for each operand in shared memory. The left one may be in registers instead."""
    if not name.startswith("HGMMA"):
        return set()
    if "gdesc[URZ]" in operands:
        # The assembler puts the zero register for a value that it knows to be undefined.
        return {"URZ"}
    first = int(re.search(r"gdesc\[UR(\d+)", operands)[1])
    return {f"UR{first + offset}" for offset in range(0 if re.match(r"\s*R\d+, gdesc", operands) else 2, 4)}
