"""Writes beside an exported program its listing: the graph as Python, and the tensors that it is called with.

torch reads no program that a later release of it wrote, but every release can run the listing.
"""

from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves


def save(program, path):
    """The program, without the paths of the machine that traced it, and its listing."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
    torch.export.save(program, path)
    write_listing(path)


def write_listing(path):
    program = torch.export.load(path)
    held = program.state_dict | program.constants
    lifted = [held[spec.target].detach() for spec in program.graph_signature.input_specs if spec.target]
    listing = {"code": program.graph_module.code, "arguments": lifted + tree_leaves(program.example_inputs)}
    torch.save(listing, path.with_suffix(".listing"))


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.pt2"):
        write_listing(path)
