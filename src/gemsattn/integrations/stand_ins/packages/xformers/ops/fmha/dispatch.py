"""Keeps xformers' switch for FlashAttention-3. It is only a hint for speed, and our tables choose the kernel."""

_use_fa3 = True


def _set_use_fa3(use_flash_attention3: bool) -> None:
    global _use_fa3
    _use_fa3 = use_flash_attention3


def _get_use_fa3() -> bool:
    return _use_fa3
