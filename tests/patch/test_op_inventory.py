"""Every attention op of PyTorch's is hooked, or listed with the reason why not. `make test-newest` finds new ones."""

import re

import torch

import gemsattn

LEFT_ALONE = {
    "its callers or its callees are hooked": [
        "_cudnn_attention_forward_no_dropout_inplace",
        "_flash_attention_forward_no_dropout_inplace",
        "_scaled_dot_product_attention_math",
        "_transformer_encoder_layer_fwd",
        "_transformer_encoder_layer_fwd.out",
        "_native_multi_head_attention.out",
        "_varlen_attn_backward",
    ],
    "its forward is always PyTorch's": ["_cudnn_attention_backward"],
    "only FlashAttention-3 implements it": [
        "_flash_attention_forward.quantized",
        "_scaled_dot_product_flash_attention.quantized",
    ],
    "it is for other devices": [
        "_scaled_dot_product_attention_math_for_mps",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_flash_attention_for_cpu_backward",
        "_scaled_dot_product_fused_attention_overrideable",
        "_scaled_dot_product_fused_attention_overrideable_backward",
    ],
    "it is a placeholder that users override": [
        "_triton_multi_head_attention",
        "_triton_multi_head_attention.out",
        "_triton_scaled_dot_attention",
        "_triton_scaled_dot_attention.out",
    ],
    "it computes no attention": ["_fused_sdp_choice"],
}


def test_no_attention_op_is_overlooked():
    gemsattn.enable()
    ops = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(("aten::", "torch_attn::"))]
    attention = [name for name in ops if re.search("attention|attn|_sdp|transformer", name)]
    hooked = {name for name in attention if "gemsattn/patch/" in torch._C._dispatch_dump(name)}
    assert "aten::scaled_dot_product_attention" in hooked
    listed = {name for names in LEFT_ALONE.values() for name in names}
    assert [name for name in attention if name not in hooked and name.partition("::")[2] not in listed] == []
