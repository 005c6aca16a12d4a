"""Writes a traced function, and its derivatives, as the source of Triton functions.

Node n becomes the variable `vn`, and its adjoint `gn`. 16-bit floats are computed in float32. `args` has these fields:

    number0                     each captured number
    double0                     the bits of each float, if anything is float64
    reciprocal0, shift0         for each that divides integers
    tensor0, size0_1, step0_1   each captured tensor, with the size of each dimension and its stride in bytes
    gradient0                   a contiguous float32 buffer for each that gets a gradient
    last0 to last3              the last b, h, q_idx and kv_idx
"""

from collections.abc import Collection, Sequence

import torch

from ....core.mods.bounds import Proof, divides_by_number, follows_from_positions
from ....core.mods.graph import BITWISE, COMPARISONS, KEY, NUMBERS, QUERY, SCORE, Node, dtype_name
from ....runtime.launch import WIDE
from .formulas import ADJOINTS, BOUNDS_OF_ABS, FORMULAS, OF_SCORES

_SEED = "gradient"


def field_suffix(proof: Proof) -> str:
    """Returns the ending of the fields for numbers, sizes and strides, which makes them 64 bits wide if need be."""
    return "" if proof.fits_int32 else WIDE


def _type_of(dtype: torch.dtype, is_narrow: bool) -> str:
    if dtype.is_floating_point:
        return "float64" if dtype == torch.float64 else "float32"
    return "int1" if dtype == torch.bool else "int32" if is_narrow and dtype == torch.int64 else dtype_name(dtype)


def _converted(value: str, source: str, target: str) -> str:
    return value if source == target else f"(({value}) != 0)" if target == "int1" else f"({value}).to(tl.{target})"


def _rounded(value: str, dtype: torch.dtype) -> str:
    is_short = dtype in (torch.float16, torch.bfloat16)
    return f"round_to({value}, tl.{dtype_name(dtype)}).to(tl.float32)" if is_short else value


class _Body:
    """Collects the statements of every node, and then those of the adjoints. The compiler drops the unused."""

    def __init__(self, nodes: Sequence[Node], proof: Proof) -> None:
        self._nodes, self._proof, self._known = nodes, proof, follows_from_positions(nodes)
        self._types = [_type_of(n.dtype, proof.fits_int32 and k) for n, k in zip(nodes, self._known, strict=True)]
        self._offset_type = "int32" if proof.fits_int32 else "int64"
        self._wide = field_suffix(proof)
        self._operands: dict[int, list[str]] = {}  # promoted; for a load, its indices within the tensor
        self._bad: dict[int, str] = {}  # says where a node's value depends on an index out of range, if it can
        self.lines: list[str] = []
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
            self._pass_on_bad(number, node)
        self.result, self.is_bad = f"v{len(nodes) - 1}", self._bad.get(len(nodes) - 1, "tl.cast(0, tl.int1)")

    def _mark_bad(self, number: int, condition: str) -> None:
        self.lines.append(
            f"bad{number} = bad{number} | ({condition})" if number in self._bad else f"bad{number} = {condition}"
        )
        self._bad[number] = f"bad{number}"

    def _pass_on_bad(self, number: int, node: Node) -> None:
        """Marks a node where an operand is bad, unless another operand decides alone, as in `(i < n) & flags[i]`."""
        for place, operand in enumerate(node.operands):
            if operand not in self._bad:
                continue
            matters = ""
            if node.op == "where" and place:
                matters = f" & {'~' * (place == 2)}v{node.operands[0]}"
            elif node.op in ("bitwise_and", "bitwise_or") and node.dtype == torch.bool:
                other = node.operands[1 - place]
                is_open = f"{'~' * (node.op == 'bitwise_or')}v{other}"
                matters = f" & ({is_open} | {self._bad[other]})" if other in self._bad else f" & {is_open}"
            self._mark_bad(number, self._bad[operand] + matters)

    def _operand(self, operand: int, target: str, node: Node) -> str:
        source = self._nodes[operand]
        if source.op == "float" and target == "float64":
            return f"tl.cast(args.double{source.place}{WIDE}, tl.int64).to(tl.float64, bitcast=True)"
        value = _converted(f"v{operand}", self._types[operand], target)
        return _rounded(value, node.common) if node.op in (*COMPARISONS, "to") else value

    def _index(self, number: int, node: Node, axis: int) -> str:
        """Returns an index that lies within the tensor, and notes where it did not."""
        operand, name, size = node.operands[axis], f"index{number}_{axis}", f"args.size{node.place}_{axis}{self._wide}"
        if self._proof.is_in_range and self._known[operand]:
            self.lines.append(f"{name} = v{operand}")
        else:
            self.lines.append(f"{name} = tl.where(v{operand} < 0, v{operand} + {size}, v{operand})")
            self.lines.append(f"is_outside = ({name} < 0) | ({name} >= {size})")
            self.lines.append(f"{name} = tl.where(is_outside, 0, {name})")
            self._mark_bad(number, "is_outside")
        return f"{name}.to(tl.{self._offset_type})"

    def _load(self, number: int, node: Node) -> str:
        indices = self._operands[number] = [self._index(number, node, axis) for axis in range(len(node.operands))]
        # The terms that vary least come first, so that few sums are formed for each score.
        axes = sorted(range(len(indices)), key=lambda axis: self._nodes[node.operands[axis]].inputs)
        # A wide multiply-add makes an address in one step. One for each score would take too many registers.
        term = "{} * {}" if node.reads(QUERY) and node.reads(KEY) else "widened({}) * widened({})"
        offset = " + ".join(term.format(indices[axis], f"args.step{node.place}_{axis}{self._wide}") for axis in axes)
        stored = "uint8" if node.dtype == torch.bool else dtype_name(node.dtype)
        return _converted(f"gather(args.tensor{node.place}, {offset or 0})", stored, self._types[number])

    def _formula(self, number: int, node: Node) -> str:
        is_narrow = self._proof.fits_int32 and all(self._known[operand] for operand in node.operands)
        common = _type_of(node.common, is_narrow)
        if common == "int1" and node.op not in (*BITWISE, "where", "to"):  # as a number, True would be -1
            common = "int32"
        targets = ["int1", common, common] if node.op == "where" else [common] * len(node.operands)
        operands = [self._operand(operand, kind, node) for operand, kind in zip(node.operands, targets, strict=True)]
        self._operands[number] = operands
        if common == "int32" and self._proof.fits_int32 and divides_by_number(node, self._nodes):
            return self._division_by_number(number, node, *operands)
        if common == "int32" and self._bounds_a_distance(node):
            template = BOUNDS_OF_ABS[node.op]
            return template.format(self._operands[node.operands[0]][0], operands[1])
        is_of_score = node.op in OF_SCORES and node.reads(SCORE) and common == "float32"
        formula = OF_SCORES[node.op] if is_of_score else FORMULAS[node.op]
        if node.op in ("floor", "ceil", "round") and not node.dtype.is_floating_point:
            formula = "{0}"
        return _converted(formula.format(*operands), "int1" if node.op in COMPARISONS else common, self._types[number])

    def _bounds_a_distance(self, node: Node) -> bool:
        """Says whether a node compares the `abs` of an int64 with a number, as windows and neighbourhoods do."""
        if node.op not in BOUNDS_OF_ABS:
            return False
        left, right = (self._nodes[operand] for operand in node.operands)
        return left.op == "abs" and left.dtype == torch.int64 and right.op == "int"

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
            is_downstream = node.op in ADJOINTS and any(leads_there[operand] for operand in node.operands)
            leads_there.append(node.dtype.is_floating_point and (number in wanted or is_downstream))
        found = {len(self._nodes) - 1: _SEED}
        for number, node in reversed([*enumerate(self._nodes)]):
            for operand, formula in zip(node.operands, ADJOINTS.get(node.op, ()), strict=False):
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
    result = f'tl.broadcast(tl.where({body.is_bad}, float("nan"), {body.result}), v0)[0]'
    return [*body.lines, f"return {result}, tl.cast({derivative}, tl.float32)"], derivative == _SEED


def _terms(nodes: Sequence[Node], number: int) -> list[int]:
    """Lists the nodes of which a bool node is the conjunction."""
    node = nodes[number]
    if node.op in ("to", "bitwise_and") and all(nodes[operand].dtype == torch.bool for operand in node.operands):
        return [term for operand in node.operands for term in _terms(nodes, operand)]
    return [number]


def mask_mod_body(nodes: Sequence[Node], proof: Proof) -> list[str]:
    """Returns the statements of a function of `position, args`."""
    body = _Body(nodes, proof)
    loads: list[bool] = []
    for node in nodes:
        loads.append(node.op == "load" or any(loads[operand] for operand in node.operands))
    terms = _terms(nodes, len(nodes) - 1)
    by_position, by_memory = (
        " & ".join(f"v{term}" for term in terms if loads[term] == wanted) or "tl.cast(1, tl.int1)"
        for wanted in (False, True)
    )
    return [*body.lines, f"return {by_position}, {by_memory}, {body.is_bad}"]


def gradients_body(nodes: Sequence[Node], proof: Proof, places: Collection[int]) -> list[str]:
    """Returns the statements of a function of `gradient, v0, position, args, TANH`, for the tensors at these places."""
    body = _Body(nodes, proof)
    loads = [number for number, node in enumerate(nodes) if node.op == "load" and node.place in places]
    for number, adjoint in body.adjoints(loads).items():
        # A hidden score has a gradient of 0, but the function may have any derivative there.
        values = f"tl.where({_SEED} == 0, 0.0, {adjoint}).to(tl.float32)"
        body.lines.append(f"scatter_add(args.gradient{nodes[number].place}, {body.dense_offset(number)}, {values})")
    return body.lines
