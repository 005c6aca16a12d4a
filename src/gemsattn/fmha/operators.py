"""The operator classes that `op=` takes. There is one pair, since our tables choose the kernel."""

from typing import ClassVar

from torch import Tensor

from ..core import support
from .common import Inputs
from .recognition import CLASSES
from .translation import Call, as_call, backward_params, forward_params


class AttentionOpBase:
    NAME: ClassVar[str]
    SUPPORTED_DTYPES = frozenset(support.DTYPES)
    SUPPORTED_MAX_K = support.MAX_VALUE_DIM  # xformers holds both head dims to it
    SUPPORTED_ATTN_BIAS_TYPES = (type(None), Tensor, *CLASSES.values())
    VARLEN_LSE_PACKED = True

    @staticmethod
    def _check(call: Call) -> object:
        return forward_params(call)

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """Returns the message of the error that the call would raise, or nothing if it would run.

        Nothing is launched.
        """
        if not hasattr(d, "attn_bias"):  # xformers' own `Inputs` will do
            raise TypeError(f"d must be an fmha.Inputs, got {type(d).__name__}")
        try:
            cls._check(as_call(d))
        except (TypeError, ValueError, NotImplementedError) as error:
            return [str(error)]
        return []


class FwOp(AttentionOpBase):
    NAME = "gemsattnF"


class BwOp(AttentionOpBase):
    NAME = "gemsattnB"

    @staticmethod
    def _check(call: Call) -> object:
        return backward_params(call)


AttentionOp = tuple[type[FwOp] | None, type[BwOp] | None]


def check_op(op: object, ours: type[AttentionOpBase], name: str = "op") -> None:
    if op is None or op is ours:
        return
    # Programs subclass an op to tune it. One with an `apply` brings a kernel of its own, which would not run.
    if not (isinstance(op, type) and issubclass(op, ours)) or hasattr(op, "apply"):
        raise ValueError(
            f"{name} must be None or gemsattn.fmha.{ours.__name__}, or a subclass without `apply`, got {op!r}"
        )


def check_pair(op: object) -> None:
    if op is None:
        return
    if not isinstance(op, (tuple, list)) or len(op) != 2:
        raise TypeError(f"op must be None or the pair (FwOp, BwOp), got {op!r}")
    check_op(op[0], FwOp, "op[0]")
    check_op(op[1], BwOp, "op[1]")
