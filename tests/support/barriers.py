"""Finds the barriers of a Hopper kernel whose shared memory the compiler is free to give to other data.

The hardware may write a barrier over that data. It shows as a NaN now and then, which no test of values can count on.
"""

import re

from support.pipelines import VALUE


def exposed_barriers(ttgir):
    """Those that are not kept alive as the kernel's last step."""
    barriers = re.findall(rf"({VALUE}) = ttg.local_alloc : \(\) -> !ttg.memdesc<[\dx]+i64", ttgir)
    ending = re.search(r"(\s*ttg.local_dealloc .*)*\s*$", ttgir.rpartition("tt.return")[0][-10_000:])[0]
    return sorted({*barriers} - {*re.findall(VALUE, ending)})
