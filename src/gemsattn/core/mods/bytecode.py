"""Finds in a function's bytecode all that it reads besides its arguments."""

import dis
import functools
from dataclasses import dataclass
from types import CodeType

from .composites import RULES

# On a symbol or a tensor these are ops, which a trace sees. Any other attribute might hold state.
OP_ATTRIBUTES = frozenset((*RULES, "dtype", "device"))

# The instructions of Python 3.10 to 3.14 that work on the stack and the locals alone. `is` and `in` are left out, as
# they can tell equal numbers apart.
_LOCAL_FAMILIES = ("LOAD_FAST", "STORE_FAST", "BINARY_", "INPLACE_", "UNARY_", "JUMP_", "POP_JUMP_", "ROT_", "DUP_")
_LOCAL_INSTRUCTIONS = frozenset(
    (
        *("RESUME", "NOP", "NOT_TAKEN", "EXTENDED_ARG", "COPY_FREE_VARS", "RETURN_VALUE", "RETURN_CONST"),
        *("LOAD_CONST", "LOAD_SMALL_INT", "PUSH_NULL", "POP_TOP", "COPY", "SWAP", "COMPARE_OP", "TO_BOOL"),
        *("PRECALL", "KW_NAMES", "CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"),
        *("BUILD_TUPLE", "BUILD_SLICE", "UNPACK_SEQUENCE", "GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER"),
    )
)


@dataclass(frozen=True, slots=True, eq=False)
class Reads:
    """Lists the variables that a code object reads. It stands for the code in a key, being quicker to hash."""

    # Each is the number of a closure's cell or the name of a global, and the chain of attributes that is taken of it.
    variables: tuple[tuple[int | str, tuple[str, ...]], ...]


@functools.lru_cache(maxsize=1024)
def reads_of(code: CodeType) -> Reads | None:
    """Returns `None` if the code might read anything else or write anything, or has an unknown instruction."""
    variables: list[tuple[int | str, tuple[str, ...]]] = []
    follows_variable = False
    for instruction in dis.get_instructions(code):
        op, name = instruction.opname, instruction.argval
        if op == "LOAD_GLOBAL" or (op == "LOAD_DEREF" and name in code.co_freevars):
            variables.append((name if op == "LOAD_GLOBAL" else code.co_freevars.index(name), ()))
            follows_variable = True
            continue
        is_attribute = op in ("LOAD_ATTR", "LOAD_METHOD")
        follows_variable = follows_variable and is_attribute and not instruction.is_jump_target
        if follows_variable:
            variables[-1] = variables[-1][0], (*variables[-1][1], name)
        elif not (
            name in OP_ATTRIBUTES if is_attribute else op in _LOCAL_INSTRUCTIONS or op.startswith(_LOCAL_FAMILIES)
        ):
            return None
    return Reads(tuple(dict.fromkeys(variables)))
