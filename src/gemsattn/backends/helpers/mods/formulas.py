"""Each op of a graph, and its adjoints, in Triton. `{0}` is the first operand, and other names are those of `ops`."""

from collections.abc import Sequence

_INFIX = {"add": "+", "sub": "-", "mul": "*", "fmod": "%", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
FORMULAS = {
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
    "true_divide": "divide({0}, {1})",
    "sqrt": "square_root({0})",
    "tanh": "precise_tanh({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "log1p": "log1p({0})",
    "expm1": "expm1({0})",
    "round": "round_half_even({0})",
    "pow": "exact_power({0}, {1})",
    "where": "tl.where({0}, {1}, {2})",
}
# What follows from positions may be floored, and must then be exact. A float32 score has been rounded already.
OF_SCORES = {"true_divide": "{0} * (1.0 / {1})", "sqrt": "tl.sqrt({0})", "tanh": "TANH({0})", "pow": "power({0}, {1})"}
# The comparisons of `abs({0})` with `{1}`, for int32 above its least value.
BOUNDS_OF_ABS = {
    "le": "is_within({0}, {1})",
    "gt": "~is_within({0}, {1})",
    "lt": "is_within({0}, tl.maximum({1}, 0) - 1)",
    "ge": "~is_within({0}, tl.maximum({1}, 0) - 1)",
}
# For each operand its adjoint, given the node's adjoint g and its value y. The ops that are left out have none.
ADJOINTS: dict[str, Sequence[str | None]] = {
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
