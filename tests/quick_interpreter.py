"""Makes the interpreter of Triton 3.6 and 3.9 several times as fast, and changes no result.

It spends most of its time on types: it checks, promotes and broadcasts the operands of every operation anew. Here it
does so once for each set of operand types, and numpy alone serves the later calls. Processes that a test starts, such
as the demo's, run the interpreter as it is.
"""

import dataclasses
import functools
import types

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_NUMPY_DTYPES = {"int1": "?", "int32": "i", "int64": "l", "uint32": "I", "uint64": "L", "fp32": "f"}


def _promotes_as_numpy(*operands):
    """Says whether Triton and numpy compute on these in the same type."""
    tensors = [each for each in operands if isinstance(each, tl.tensor)]
    if any(_NUMPY_DTYPES.get(each.dtype.name) != each.handle.data.dtype.char for each in tensors):
        return False
    names = {each.dtype.name for each in tensors}
    constants = [each for each in operands if not isinstance(each, tl.tensor)]
    if names == {"fp32"}:
        return all(each == 0 or not (abs(each) < 2**-126 or 2**127 < abs(each) < np.inf) for each in constants)
    is_one_type = len(names) == 1 or names == {"int32", "int64"}
    return is_one_type and all(isinstance(each, int) and (each >= 0 or "u" not in str(names)) for each in constants)


def _elementwise(function):
    return lambda *operands: function if _promotes_as_numpy(*operands) else None


def _reflected(find):
    def find_reflected(right, left):
        function = find(left, right)
        return function and (lambda right, left: function(left, right))

    return find_reflected


def _add(left, right):
    if isinstance(left, tl.tensor) and left.dtype.is_ptr():
        size = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda pointers, offsets: pointers + size * np.asarray(offsets).astype(np.uint64)
    return _elementwise(np.add)(left, right)


def _where(_condition, *operands):
    return np.where if _promotes_as_numpy(*operands) else None


def _cast(tensor, dtype):
    """Leaves the 16-bit and 8-bit floats to the interpreter."""
    if (
        isinstance(tensor, tl.tensor)
        and _promotes_as_numpy(tensor)
        and dtype.name in _NUMPY_DTYPES
        and dtype != tl.int1
    ):
        return lambda data, _: data.astype(_NUMPY_DTYPES[dtype.name], copy=False)
    return None


def _load(pointers, *mask_and_other):
    if len(mask_and_other) == 1 or any(isinstance(each, tl.tensor) for each in mask_and_other[1:]):
        return None
    dtype = interpreter._get_np_dtype(pointers.dtype.element_ty)
    if mask_and_other and mask_and_other[1] != 0 and pointers.dtype.element_ty.name not in _NUMPY_DTYPES:
        return None

    def load(addresses, mask=True, other=0):
        shape = addresses.shape
        return interpreter._interpreter.load(addresses, np.full(shape, mask), np.full(shape, other, dtype), dtype)

    return load


def _shortcut(checked, find):
    """Wraps an operation. `find` gets its operands, and returns a function of their arrays that does the same, or None.

    The first call with each set of types runs both, and the function is used only if it gave the same array.
    """
    known = {}

    def learn(operands, arrays):
        expected, function = checked(*operands), find(*(getattr(each, "value", each) for each in operands))
        if function is None or not isinstance(expected, tl.tensor):
            return expected, None
        got, right = function(*arrays), expected.handle.data
        if (got.dtype, got.shape) != (right.dtype, right.shape):
            return expected, None
        assert np.array_equal(got, right, equal_nan=True), (checked, operands)
        return expected, (function, {**vars(expected), "handle": None}, expected.handle.dtype)

    def operation(*operands, **options):
        if options:
            return checked(*operands, **options)
        key, arrays = [], []
        for each in operands:
            kind = type(each)
            if kind is tl.tensor:
                array = each.handle.data
                key += each.type.name, array.dtype.char
            else:
                array = each.value if kind is tl.constexpr else each
                key += type(array), repr(array)
            arrays.append(array)
        if (shortcut := known.get(key := tuple(key), False)) is False:
            result, known[key] = learn(operands, arrays)
            return result
        if shortcut is None:
            return checked(*operands)
        function, fields, dtype = shortcut
        result, handle = object.__new__(tl.tensor), object.__new__(TensorHandle)
        handle.data, handle.dtype, handle.attr = function(*arrays), dtype, {}
        result.__dict__ = {**fields, "handle": handle}
        return result

    return operation


def _add_shortcuts():
    arithmetic = {"sub": np.subtract, "mul": np.multiply, "and": np.bitwise_and, "or": np.bitwise_or, "mod": np.fmod}
    arithmetic |= {"xor": np.bitwise_xor, "floordiv": lambda a, b: (a - np.fmod(a, b)) // b}
    methods = {name: _elementwise(function) for name, function in arithmetic.items()} | {"add": _add}
    methods |= {f"r{name}": _reflected(find) for name, find in methods.items()}
    others = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
    others |= {"ne": np.not_equal, "lshift": np.left_shift, "rshift": np.right_shift}
    methods |= {name: _elementwise(function) for name, function in others.items()}
    methods["getitem"] = lambda *_: np.ndarray.__getitem__
    for name, find in methods.items():
        setattr(tl.tensor, f"__{name}__", _shortcut(getattr(tl.tensor, f"__{name}__"), find))
    tl.tensor.to = _shortcut(tl.tensor.to, _cast)
    functions = {"minimum": _elementwise(np.minimum), "maximum": _elementwise(np.maximum), "where": _where}
    functions |= {"cast": _cast, "load": _load, "arange": lambda *_: functools.partial(np.arange, dtype=np.int32)}
    for name, find in functions.items():
        setattr(tl, name, _shortcut(getattr(tl, name), find))


def _cache_types():
    """Each new tensor would spell out its shape as constants, and each new block type check its sides."""
    fields_of_tensors, fields_of_blocks = {}, {}
    new_tensor, new_block = tl.tensor.__init__, tl.block_type.__init__

    def tensor(self, handle, type):
        if (fields := fields_of_tensors.get(type.name)) is None:
            new_tensor(self, None, type)
            fields = fields_of_tensors[type.name] = vars(self)
        self.__dict__ = {**fields, "handle": handle}

    def block(self, element_ty, shape):
        if (fields := fields_of_blocks.get(key := (element_ty.name, *shape))) is None:
            new_block(self, element_ty, shape)
            fields = fields_of_blocks[key] = vars(self)
        self.__dict__ = {**fields}

    tl.tensor.__init__, tl.block_type.__init__ = tensor, block
    numpy_dtypes, numpy_dtype = {}, interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda of: (
        numpy_dtypes.get(of.name) or numpy_dtypes.setdefault(of.name, numpy_dtype(of))
    )


def _patch_for_good():
    """Each launch, and each call within it, would swap the language's built-ins for interpreted ones."""
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    nothing = types.SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda _: nothing


def _skip_overflow_checks():
    """They repeat each integer operation in 64 bits, for an assertion that is dropped outside debug mode."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def install():
    if triton.__version__.startswith(("3.6.", "3.9.")):
        _patch_for_good()
        _skip_overflow_checks()
        _cache_types()
        _add_shortcuts()
