"""A mypy plugin that exempts jitted functions, which are in Triton's language, and nothing else in their files."""

import ast
import re
from pathlib import Path

from mypy.nodes import MypyFile
from mypy.plugin import Plugin

_JITTED = re.compile(r"(triton|gluon)\.(jit|constexpr_function)\b")


class Kernels(Plugin):
    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        # This is the one hook that sees a file before it is checked.
        if file.fullname.startswith("trinorm.") and file.path.endswith(".py"):
            for node in ast.walk(ast.parse(Path(file.path).read_bytes())):
                if isinstance(node, ast.FunctionDef) and any(map(_JITTED.match, map(ast.unparse, node.decorator_list))):
                    lines = range(node.decorator_list[0].lineno, node.end_lineno + 1)
                    file.ignored_lines.update({line: [] for line in lines})
        return []


def plugin(version: str) -> type[Plugin]:
    return Kernels
