"""L2 eviction hints on tensor copies, which Gluon 3.6 cannot express: they are added to the compiled PTX."""

import re
from collections.abc import Sequence

from triton.runtime.cache import get_cache_manager

# Matrices of weights are two-dimensional, and every block reads them again, so they are left alone.
_COPIES = {"loads": r"[3-5]d\.shared::\w+\.global", "stores": r"[3-5]d\.global\.shared::cta"}
_POLICY = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"


def evicting_first(kernel_hash: str, ptx: str, copies: Sequence[str]) -> str:
    """The path of a PTX file, in Triton's cache, in which L2 evicts these "loads" or "stores" before other data."""
    for kind in copies:
        copy = rf"(@%p\d+ cp\.async\.bulk\.tensor\.{_COPIES[kind]}\S*)( [^;]*);"
        ptx = re.sub(copy, rf"{{ {_POLICY} \1.L2::cache_hint\2, policy; }}", ptx)
    cache, name = get_cache_manager(kernel_hash), f"evict_first_{'_'.join(copies)}.ptx"
    return str(cache.get_file(name) or cache.put(ptx, name, binary=False))
