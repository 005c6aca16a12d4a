"""Writes a traced function, and its derivatives, as the source of Triton functions.

Node n becomes the variable `vn`, and its adjoint `gn`. Floats are computed in float32. `args` has these fields:

    number0                     each captured number
    reciprocal0, shift0         for each that divides integers
    tensor0, size0_1, step0_1   each captured tensor, with the size and the stride of each dimension
    gradient0                   a contiguous float32 buffer for each that gets a gradient
    last0 to last3              the last b, h, q_idx and kv_idx
"""

from collections.abc import Collection, Sequence

import torch

from ....core.mods.bounds import Proof, divides_by_number, follows_from_positions
from ....core.mods.graph import BITWISE, COMPARISONS, KEY, NUMBERS, SCORE, Node, dtype_name
from ....runtime.launch import WIDE

_INFIX = {"add": "+", "sub": "-", "mul": "*", "fmod": "%", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMULAS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{
        op: f"tl.{op}({{0}})"
        for op in ("abs", "floor", "ceil", "exp", "exp2", "log", "log2", "rsqrt", "sin", "cos", "erf")
    },
    **{op: f"{op}({{0}}, {{1}})" for op in ("remainder", "floor_divide", "trunc_divide")},
    **dict.fromkeys(("minimum", "clamp_max"), "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"),
    **dict.fromkeys(("maximum", "clamp_min"), "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)"),
    **dict.fromkeys(("to", "detach"), "{0}"),
    "neg": "-{0}",
    "bitwise_not": "~{0}",
    "bitwise_left_shift": "shift_left({0}, {1})",
    "bitwise_right_shift": "shift_right({0}, {1})",
    "true_divide": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "precise_tanh({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "log1p": "log1p({0})",
    "expm1": "expm1({0})",
    "round": "round_half_even({0})",
    "pow": "power({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
}
# What follows from positions may be floored, and must then be exact. A score has been rounded already.
_OF_SCORES = {"true_divide": "{0} * (1.0 / {1})", "sqrt": "tl.sqrt({0})", "tanh": "TANH({0})"}
# For each operand its adjoint, given the node's adjoint g and its value y. The ops that are left out have none.
_ADJOINTS: dict[str, Sequence[str | None]] = {
    "to": ("{g}",),
    "add": ("{g}", "{g}"),
    "sub": ("{g}", "-{g}"),
    "neg": ("-{g}",),
    "mul": ("{g} * {1}", "{g} * {0}"),
    "true_divide": ("{g} * (1.0 / {1})", "-{g} * {y} * (1.0 / {1})"),
    "remainder": ("{g}", "-{g} * floor_divide({0}, {1})"),
    "fmod": ("{g}", "-{g} * trunc_divide({0}, {1})"),
    "pow": (
        "tl.where({1} == 0, 0.0, {g} * {1} * power({0}, {1} - 1.0))",
        "tl.where(({0} == 0) & ({1} >= 0), 0.0, {g} * {y} * tl.log({0}))",
    ),
    "maximum": ("{g} * share_of_maximum({0}, {1})", "{g} * share_of_maximum({1}, {0})"),
    "minimum": ("{g} * share_of_maximum({1}, {0})", "{g} * share_of_maximum({0}, {1})"),
    "clamp_min": ("tl.where({0} >= {1}, {g}, 0.0)", "tl.where({0} < {1}, {g}, 0.0)"),
    "clamp_max": ("tl.where({0} <= {1}, {g}, 0.0)", "tl.where({0} > {1}, {g}, 0.0)"),
    "where": (None, "tl.where({0}, {g}, 0.0)", "tl.where({0}, 0.0, {g})"),
    "abs": ("tl.where({0} == 0, 0.0, tl.where({0} < 0, -{g}, {g}))",),
    "exp": ("{g} * {y}",),
    "exp2": ("{g} * {y} * 0.6931471805599453",),
    "expm1": ("{g} * ({y} + 1.0)",),
    "log": ("{g} / {0}",),
    "log2": ("{g} * 1.4426950408889634 / {0}",),
    "log1p": ("{g} / ({0} + 1.0)",),
    "sqrt": ("{g} * 0.5 / {y}",),
    "rsqrt": ("{g} * -0.5 * {y} * {y} * {y}",),
    "tanh": ("{g} * (1.0 - {y} * {y})",),
    "sigmoid": ("{g} * {y} * (1.0 - {y})",),
    "sin": ("{g} * tl.cos({0})",),
    "cos": ("-{g} * tl.sin({0})",),
    "erf": ("{g} * 1.1283791670955126 * tl.exp(-{0} * {0})",),
}
_SEED = "gradient"


def field_suffix(proof: Proof) -> str:
    """Returns the ending of the fields for numbers, sizes and strides, which makes them 64 bits wide if need be."""
    return "" if proof.fits_int32 else WIDE


def _type_of(dtype: torch.dtype, is_narrow: bool) -> str:
    if dtype.is_floating_point:
        return "float32"
    return "int1" if dtype == torch.bool else "int32" if is_narrow and dtype == torch.int64 else dtype_name(dtype)


def _converted(value: str, source: str, target: str) -> str:
    return value if source == target else f"(({value}) != 0)" if target == "int1" else f"({value}).to(tl.{target})"


class _Body:
    """Collects the statements of every node, and then those of the adjoints. The compiler drops the unused."""

    def __init__(self, nodes: Sequence[Node], proof: Proof) -> None:
        self._nodes, self._proof, self._known = nodes, proof, follows_from_positions(nodes)
        self._types = [_type_of(n.dtype, proof.fits_int32 and k) for n, k in zip(nodes, self._known, strict=True)]
        self._offset_type = "int32" if proof.fits_int32 else "int64"
        self._wide = field_suffix(proof)
        self._operands: dict[int, list[str]] = {}  # promoted; for a load, its indices within the tensor
        self.lines = ["is_bad = tl.cast(0, tl.int1)"]
        self.result = f"v{len(nodes) - 1}"
        for axis in range(4):
            is_index = any(node.op == "load" and node.reads(axis + 1) for node in nodes)
            position = f"clamped(position[{axis}], args.last{axis})" if is_index else f"position[{axis}]"
            self.lines.append(f"v{axis + 1} = tl.cast({position}, tl.{self._types[axis + 1]})")
        for number, node in enumerate(nodes[KEY + 1 :], KEY + 1):
            if node.op in NUMBERS:
                value = f"tl.cast(args.number{node.place}{self._wide}, tl.{self._types[number]})"
            else:
                value = self._load(number, node) if node.op == "load" else self._formula(number, node)
            self.lines.append(f"v{number} = {value}")

    def _index(self, number: int, node: Node, axis: int) -> str:
        """Returns an index that lies within the tensor, and notes where it did not."""
        operand, name, size = node.operands[axis], f"index{number}_{axis}", f"args.size{node.place}_{axis}{self._wide}"
        if self._proof.is_in_range and self._known[operand]:
            self.lines.append(f"{name} = v{operand}")
        else:
            self.lines.append(f"{name} = tl.where(v{operand} < 0, v{operand} + {size}, v{operand})")
            self.lines.append(f"is_outside = ({name} < 0) | ({name} >= {size})")
            self.lines.append(f"is_bad, {name} = is_bad | is_outside, tl.where(is_outside, 0, {name})")
        return f"{name}.to(tl.{self._offset_type})"

    def _load(self, number: int, node: Node) -> str:
        indices = self._operands[number] = [self._index(number, node, axis) for axis in range(len(node.operands))]
        # The terms that vary least come first, so that few sums are formed for each score.
        axes = sorted(range(len(indices)), key=lambda axis: self._nodes[node.operands[axis]].inputs)
        offset = " + ".join(f"{indices[axis]} * args.step{node.place}_{axis}{self._wide}" for axis in axes) or "0"
        stored = "uint8" if node.dtype == torch.bool else dtype_name(node.dtype)
        return _converted(f"tl.load(args.tensor{node.place} + ({offset}))", stored, self._types[number])

    def _formula(self, number: int, node: Node) -> str:
        is_narrow = self._proof.fits_int32 and all(self._known[operand] for operand in node.operands)
        common = _type_of(node.common, is_narrow)
        if common == "int1" and node.op not in (*BITWISE, "where", "to"):  # as a number, True would be -1
            common = "int32"
        targets = ["int1", common, common] if node.op == "where" else [common] * len(node.operands)
        operands = [_converted(f"v{n}", self._types[n], kind) for n, kind in zip(node.operands, targets, strict=True)]
        self._operands[number] = operands
        if node.op == "to" and node.dtype in (torch.float16, torch.bfloat16):
            return f"round_to({operands[0]}, tl.{dtype_name(node.dtype)}).to(tl.float32)"
        if common == "int32" and self._proof.fits_int32 and divides_by_number(node, self._nodes):
            return self._division_by_number(number, node, *operands)
        formula = _OF_SCORES[node.op] if node.op in _OF_SCORES and node.reads(SCORE) else _FORMULAS[node.op]
        if node.op in ("floor", "ceil", "round") and common != "float32":
            formula = "{0}"
        return _converted(formula.format(*operands), "int1" if node.op in COMPARISONS else common, self._types[number])

    def _division_by_number(self, number: int, node: Node, dividend: str, divisor: str) -> str:
        place = self._nodes[node.operands[1]].place
        function = "divide_natural" if node.operands[0] <= KEY else "divide_signed"
        quotient = f"{function}({dividend}, args.reciprocal{place}, args.shift{place})"
        result = quotient if node.op == "floor_divide" else f"{dividend} - {quotient} * {divisor}"
        return _converted(result, "int32", self._types[number])

    def adjoints(self, wanted: Collection[int]) -> dict[int, str]:
        """Adds the statements that take the result's adjoint back to the wanted nodes. Returns their variables."""
        leads_there: list[bool] = []
        for number, node in enumerate(self._nodes):
            is_downstream = node.op in _ADJOINTS and any(leads_there[operand] for operand in node.operands)
            leads_there.append(node.dtype.is_floating_point and (number in wanted or is_downstream))
        found = {len(self._nodes) - 1: _SEED}
        for number, node in reversed([*enumerate(self._nodes)]):
            for operand, formula in zip(node.operands, _ADJOINTS.get(node.op, ()), strict=False):
                if number in found and formula is not None and leads_there[operand]:
                    term = formula.format(*self._operands[number], g=found[number], y=f"v{number}")
                    total = f"{found[operand]} + ({term})" if operand in found else term
                    found[operand] = _SEED if total == _SEED else f"g{operand}"
                    self.lines.append(f"g{operand} = {total}")
        return {number: found[number] for number in wanted if number in found}

    def dense_offset(self, number: int) -> str:
        """Returns where a load's element lies in a contiguous tensor."""
        offset, place = f"tl.cast(0, tl.{self._offset_type})", self._nodes[number].place
        for axis, index in enumerate(self._operands[number]):
            offset = f"({offset}) * args.size{place}_{axis}{self._wide} + {index}"
        return offset


def score_mod_body(nodes: Sequence[Node], proof: Proof) -> tuple[list[str], bool]:
    """Returns the statements of a function of `v0, position, args, TANH`, and whether its derivative is 1."""
    body = _Body(nodes, proof)
    body.lines.append(f"{_SEED} = tl.cast(1.0, tl.float32)")
    derivative = body.adjoints([SCORE]).get(SCORE, "0.0")
    result = f'tl.broadcast(tl.where(is_bad, float("nan"), {body.result}), v0)[0]'
    return [*body.lines, f"return {result}, {derivative}"], derivative == _SEED


def mask_mod_body(nodes: Sequence[Node], proof: Proof) -> list[str]:
    """Returns the statements of a function of `position, args`."""
    body = _Body(nodes, proof)
    return [*body.lines, f"return {body.result}, is_bad"]


def gradients_body(nodes: Sequence[Node], proof: Proof, places: Collection[int]) -> list[str]:
    """Returns the statements of a function of `gradient, v0, position, args, TANH`, for the tensors at these places."""
    body = _Body(nodes, proof)
    loads = [number for number, node in enumerate(nodes) if node.op == "load" and node.place in places]
    for number, adjoint in body.adjoints(loads).items():
        # A hidden score has a gradient of 0, but the function may have any derivative there.
        values = f"tl.where({_SEED} == 0, 0.0, {adjoint})"
        body.lines.append(f"scatter_add(args.gradient{nodes[number].place}, {body.dense_offset(number)}, {values})")
    return body.lines
