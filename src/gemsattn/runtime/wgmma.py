"""Finding the Hopper code that ptxas 12.8, which Triton 3.6 brings, assembles wrongly and without a word.

`wgmma` reads a tile through a descriptor: its address in shared memory, plus a constant whose upper half gives its
layout. Where tiles of two layouts take turns at one address, ptxas may build the second's descriptors from registers
that it never wrote. Keys of 64 columns and values of 32 do that, unless the pipeline gives each its own buffers.
"""

import re
from collections import defaultdict

# As Triton's `arch` option, this keeps the GPU's instruction set but multiplies with `mma.sync`.
ARCH_WITHOUT_WGMMA = "sm89"

_PRODUCT = re.compile(r"wgmma\.mma_async[^;]*")
_WIDE_REGISTER = re.compile(r"%rd\d+")
_PLUS_CONSTANT = re.compile(r"(?:add\.s64|or\.b64)\s+(%rd\d+), (%rd\d+), (-?\d+);")


def mixes_layouts(ptx: str) -> bool:
    """Says whether `wgmma` reads one address in shared memory through descriptors of several layouts."""
    descriptors = {register for product in _PRODUCT.findall(ptx) for register in _WIDE_REGISTER.findall(product)}
    layouts = defaultdict(set)
    for result, address, constant in _PLUS_CONSTANT.findall(ptx):
        if result in descriptors:
            layouts[address].add(int(constant) >> 32)
    return any(len(at_one_address) > 1 for at_one_address in layouts.values())
