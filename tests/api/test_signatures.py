"""A program for flash-attn 2.8 may pass any argument by position or by name."""

import inspect

import pytest

import gemsattn
from tests.helpers import run_python

OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale=None k_descale=None v_descale=None"
PYTHON = {
    "flash_attn_func": f"q k v {OPTIONS} * {DESCALES}",
    "flash_attn_kvpacked_func": f"q kv {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv {OPTIONS}",
    "flash_attn_varlen_func": f"q k v {OFFSETS} {OPTIONS} block_table=None * seqused_k=None leftpad_k=None {DESCALES}",
    "flash_attn_varlen_kvpacked_func": f"q kv {OFFSETS} {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
    f"softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False * {DESCALES}",
}
BAND = "is_causal window_size_left window_size_right softcap"
BACKWARD = "dout q k v out softmax_lse dq dk dv"
CPP = {
    "mha_fwd": f"q k v out alibi_slopes p_dropout softmax_scale {BAND} return_softmax gen",
    "mha_varlen_fwd": "q k v out cu_seqlens_q cu_seqlens_k seqused_k leftpad_k block_table alibi_slopes max_seqlen_q "
    f"max_seqlen_k p_dropout softmax_scale zero_tensors {BAND} return_softmax gen num_splits",
    "mha_bwd": f"{BACKWARD} alibi_slopes p_dropout softmax_scale {BAND} deterministic gen rng_state",
    "mha_varlen_bwd": f"{BACKWARD} cu_seqlens_q cu_seqlens_k alibi_slopes max_seqlen_q max_seqlen_k p_dropout "
    f"softmax_scale zero_tensors {BAND} deterministic gen rng_state",
    "mha_fwd_kvcache": "q kcache vcache k v seqlens_k rotary_cos rotary_sin cache_batch_idx leftpad_k block_table "
    f"alibi_slopes out softmax_scale {BAND} is_rotary_interleaved num_splits",
}


@pytest.mark.parametrize("name", PYTHON)
def test_the_python_functions(name):
    parameters = inspect.signature(getattr(gemsattn, name)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare)[1:-1].replace("-1, -1", "-1,-1").split(", ") == PYTHON[name].split()


@pytest.mark.parametrize("name", CPP)
def test_the_cpp_functions(name):
    assert inspect.getfullargspec(getattr(gemsattn, name)).args == CPP[name].split()


def test_all_are_exported():
    assert {*PYTHON, *CPP, "bert_padding"} <= set(gemsattn.__all__)


def test_importing_loads_neither_triton_nor_the_compiler():
    loaded = "import sys, gemsattn; print([name for name in ('triton', 'torch._dynamo') if name in sys.modules])"
    assert run_python("-c", loaded) == "[]\n"
