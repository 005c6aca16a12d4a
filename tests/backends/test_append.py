"""New tokens go into their slots of a cache, rotated by their positions, and nothing else changes."""

import math

import pytest
import torch

from gemsattn.core.params import FLOAT8, NewTokens
from gemsattn.ops.forward import forward
from gemsattn.ops.kvcache import append
from tests.backends.checks import assert_appended, assert_outputs, check_forward, far_apart, fences
from tests.helpers import CAUSAL, DEVICE, HALF, randn, size
from tests.sequences import ints, make_call, scored, with_keys

LENS_K = (size(30, 300), 0, 15)
PLACES = {"leftpad": [3, 5, 0], "batch_index": [3, 0, 1]}
both_layouts = pytest.mark.parametrize("keys", ["cached", "paged"])


def call_with_capacity(keys, capacity, len_q=None, lens_k=LENS_K, **options):
    options = {"heads": 4, "key_heads": 2, "spare": capacity, **PLACES, **options}
    return make_call((len_q or capacity,) * len(lens_k), lens_k, keys, CAUSAL, **options)


def new_tokens(params, count, turning=0, interleaved=True, dtype=None):
    shapes = [(params.batch, count, cache.shape[1], cache.shape[3]) for cache in params[1:3]]
    k, v = (randn(*shape, dtype=dtype or params.q.dtype).transpose(1, 2) for shape in shapes)
    if not turning:
        return NewTokens(k, v)
    angles = torch.rand(params.key_capacity, turning // 2, device=DEVICE) * math.tau
    return NewTokens(k, v, angles.cos().to(params.q.dtype), angles.sin().to(params.q.dtype), interleaved)


def rotated_at(x, new, position):
    """`(H, D)` in float64: each pair of dims is a complex number."""
    x = x.double().clone()
    if new.cos is not None:
        half = new.cos.shape[1]
        real, imaginary = (
            x[:, : 2 * half].unflatten(1, (half, 2) if new.interleaved else (2, half)).unbind(1 + new.interleaved)
        )
        product = torch.complex(real, imaginary) * torch.complex(new.cos[position].double(), new.sin[position].double())
        real[:], imaginary[:] = product.real, product.imag
    return x


def slot(params, b, position):
    sequences, page_size = params.key_sequences, params.k.shape[2]
    entry = b if sequences.batch_index is None else int(sequences.batch_index[b])
    if sequences.block_table is None:
        return entry, slice(None), position
    return int(sequences.block_table[entry, position // page_size]), slice(None), position % page_size


def expected_caches(params, new):
    """In float64, and where they are written."""
    k, v = params.k.double(), params.v.double()
    written = torch.zeros(k.shape[:3], dtype=torch.bool, device=DEVICE)
    for b, used in enumerate(params.key_sequences.used.tolist()):
        for i in range(min(new.k.shape[2], params.key_capacity - used)):
            where = slot(params, b, used + i)
            k[where], v[where], written[where] = (
                rotated_at(new.k[b, :, i], new, used + i),
                new.v[b, :, i].double(),
                True,
            )
    return k, v, written


def assert_same(got, expected, rtol=0.0):
    torch.testing.assert_close(got.double(), expected.double(), atol=rtol and 1e-6, rtol=rtol, equal_nan=True)


def check_append(params, new, q_per_token=True):
    """Returns the call that follows."""
    k, v, written = expected_caches(params, new)
    used, old_q = params.key_sequences.used.tolist(), params.q.clone()
    with fences():
        following = append(params, new, q_per_token)
    assert_appended()
    rounding = 0 if new.cos is None else torch.finfo(params.q.dtype).eps
    assert_same(params.k[~written], k[~written])
    assert_same(params.k[written], k[written], rounding)
    assert_same(params.v, v)
    for b, rows in enumerate(old_q.transpose(1, 2)):
        expected = [rotated_at(row, new, used[b] + i * q_per_token) for i, row in enumerate(rows)]
        assert_same(following.q[b], torch.stack(expected, 1), rounding)
    assert torch.equal(params.q, old_q)
    assert params.key_sequences.used.tolist() == used
    return following


@pytest.mark.memcheck
@both_layouts
@pytest.mark.parametrize("turning", [0, 64])
def test_the_forward_sees_the_new_tokens(portable, keys, turning):
    params = call_with_capacity(keys, 2)
    following = check_append(params, new_tokens(params, 2, turning))
    outputs = check_forward(portable, following)
    assert_outputs(outputs, with_keys(params._replace(q=following.q), used=params.key_sequences.used + 2))


@both_layouts
def test_a_prefill_goes_into_the_cache(backend, keys):
    count = size(17, 150)
    params = call_with_capacity(keys, count, lens_k=LENS_K[:1], heads=2, key_heads=1, leftpad=[3], batch_index=[1])
    check_forward(backend, check_append(params, new_tokens(params, count, 64)))


@pytest.mark.parametrize("q_per_token", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("turning", [22, 64])
def test_rotary_styles(turning, interleaved, q_per_token):
    params = call_with_capacity("cached", 2)
    check_append(params, new_tokens(params, 2, turning, interleaved), q_per_token)


@pytest.mark.parametrize(("count", "len_q"), [(1, 3), (3, 1)])
def test_queries_and_new_keys_may_differ_in_number(count, len_q):
    params = call_with_capacity("cached", 3, len_q)
    check_append(params, new_tokens(params, count, 64))


@pytest.mark.parametrize("page_size", [1, 5])
def test_new_tokens_cross_pages(page_size):
    params = call_with_capacity("paged", 7, page_size=page_size)
    check_append(params, new_tokens(params, 7, 64))


@pytest.mark.parametrize("interleaved", [False, True])
def test_float32_and_odd_head_dims(interleaved):
    params = call_with_capacity("cached", 2, dtype=torch.float32, dim=19, dim_v=37, leftpad=None, batch_index=None)
    check_append(params, new_tokens(params, 2, 18, interleaved))


def test_strided_tokens_and_float32_angles():
    params = call_with_capacity("cached", 2)
    new = new_tokens(params, 2, 64)
    cos, sin = torch.stack([new.cos, new.sin], 2).float().unbind(2)
    check_append(params, NewTokens(new.k.mT.contiguous().mT, new.v[:1].expand_as(new.v), cos, sin.T.contiguous().T))


@pytest.mark.parametrize("layout", ["one pool", "transposed", "misaligned"])
def test_the_cache_itself_is_written_whatever_its_layout(portable, layout):
    params = call_with_capacity("paged", 2)
    k, v = {
        "one pool": lambda *both: torch.stack(both, 1).unbind(1),
        "transposed": lambda *both: [cache.mT.contiguous().mT for cache in both],
        "misaligned": lambda *both: [torch.cat([cache[..., :1], cache], 3)[..., 1:] for cache in both],
    }[layout](params.k, params.v)
    params = params._replace(k=k, v=v)
    check_forward(portable, check_append(params, new_tokens(params, 2, 64)))


def test_tokens_beyond_the_capacity_are_dropped():
    params = call_with_capacity("cached", 1)
    check_append(params, new_tokens(params, 3))


@pytest.mark.parametrize("axis", [0, 1, 2])
@both_layouts
def test_offsets_beyond_32_bits(keys, axis):
    params = call_with_capacity(
        "cached", 1, lens_k=(2, 2, 2), heads=3, key_heads=3, leftpad=[0] * 3, batch_index=[2, 0, 1]
    )
    params = with_keys(far_apart(params, axis), block_table=ints([[1], [2], [0]]) if keys == "paged" else None)
    check_append(params, new_tokens(params, 1))


def test_fp8_tokens_go_in_as_they_are():
    params = scored(
        call_with_capacity("cached", 2, key_dtype=FLOAT8), descales=(torch.full((3, 2), 2.0, device=DEVICE),) * 3
    )
    new = new_tokens(params, 2, dtype=FLOAT8)
    k, v, _ = expected_caches(params, new)
    append(params, new, True)
    assert_appended()
    assert_same(params.k, k)
    assert_same(params.v, v)


def test_16_bit_tokens_are_quantised_and_saturate(portable):
    """The descales are powers of two, so only the cast rounds."""
    params = call_with_capacity("cached", 2, key_dtype=FLOAT8)
    of_k, of_v = 2.0 ** torch.randint(-2, 2, (2, 3, 2), device=DEVICE)
    params, new = scored(params, descales=(None, of_k, of_v)), new_tokens(params, 2)
    new.v[0, 0, 0, :4] = torch.tensor([1e4, -1e4, math.inf, 1e-3])
    quantised = [(x / by[..., None, None]).clamp(-448, 448).to(FLOAT8) for x, by in ((new.k, of_k), (new.v, of_v))]
    k, v, _ = expected_caches(params, NewTokens(*quantised))
    following = append(params, new, True)
    assert_appended()
    assert_same(params.k, k)
    assert_same(params.v, v)
    check_forward(portable, following)


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds():
    params = call_with_capacity("cached", 2, lens_k=(0,), heads=1, key_heads=1, leftpad=[0], batch_index=[0])
    q, k, v = (tensor.repeat(66000, 1, 1, 1) for tensor in params.qkv)
    numbers = torch.arange(66000, dtype=torch.int32, device=DEVICE)
    params = with_keys(params._replace(q=q, k=k, v=v), used=numbers * 0, leftpad=numbers * 0, batch_index=numbers)
    new = new_tokens(params, 2)
    append(params, new, True)
    assert_appended()
    assert torch.equal(k, new.k)
    assert torch.equal(v, new.v)


@pytest.mark.gpu
@both_layouts
def test_a_cuda_graph_follows_the_growing_lengths(keys):
    """Under the shipped tables. The first sequence outgrows any split of the keys made for its length at capture."""
    params = call_with_capacity(keys, 2000, 1, lens_k=(1, 0, 127))
    new, used = new_tokens(params, 1, 64), params.key_sequences.used
    forward(append(params, new, True))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        following = append(params, new, True)
        outputs = forward(following)
        used += 1
    for steps in (1, 1, 1900):
        for _ in range(steps - 1):
            new.k.normal_(), new.v.normal_()
            graph.replay()
        params.q.normal_()
        k, v, _ = expected_caches(params, new)
        graph.replay()
        assert_same(params.k, k, torch.finfo(HALF).eps)
        assert_same(params.v, v)
        assert_outputs(outputs, params._replace(q=following.q))
    assert used.tolist() == [4 + 1902, 5 + 1902, 127 + 1902]
