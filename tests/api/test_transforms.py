"""The direct calls under `torch.func`, against the same transforms of plain PyTorch."""

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import gemsattn
from tests.api.combinations import arguments
from tests.helpers import DEVICE, assert_counts, assert_one_pattern, compile_whole, randn, size
from tests.sequences import ints, slopes

SAMPLES, BATCH, HEADS = 3, 2, 2
LENGTH, DIM = size((6, 16), (150, 64))


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=size(5e-5, 2e-3), rtol=1e-3)


def plainly(q, k, v, mask=None, bias=0, sinks=None, alibi_slopes=None, q_segment_ids=None, kv_segment_ids=None):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    scores, rows = q @ k.mT * DIM**-0.5 + bias, torch.arange(LENGTH, device=DEVICE)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * (rows - rows[:, None]).abs()
    weights = scores.exp() * (1 if mask is None else mask)
    if q_segment_ids is not None:
        weights = weights * (q_segment_ids[:, None, :, None] == kv_segment_ids[:, None, None])
    total = weights.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    return (weights / total[..., None] @ v).transpose(1, 2), total.log()


def ours(*args, **kwargs):
    return gemsattn.attention(*args, **kwargs, return_lse=True)


def loss_of(function):
    def loss(learned, constants):
        out, lse = function(**learned, **constants)
        return out.sin().sum() + lse.cos().sum()

    return loss


def make(name, *leading):
    matrix = (LENGTH, LENGTH)
    if name == "ids":
        return (torch.arange(LENGTH, device=DEVICE) // 4).expand(*leading, BATCH, -1).int()
    if name == "slopes":
        return slopes(*leading, HEADS)
    shapes = {
        "sinks": (HEADS,),
        "shared": (1, HEADS, *matrix),
        "own": (BATCH, 1, *matrix),
        "keys": (BATCH, 1, 1, LENGTH),
    }
    return floats(*leading, *shapes.get(name, (BATCH, LENGTH, HEADS, DIM)))


@pytest.mark.parametrize(
    ("argument", "kind", "is_batched", "is_learned", "forwards", "backwards"),
    [
        ("v", "rows", False, True, 1, 1),
        ("bias", "shared", False, False, 1, 1),
        ("bias", "shared", False, True, 1, SAMPLES),
        ("bias", "shared", True, False, SAMPLES, SAMPLES),
        ("bias", "own", True, True, 1, 1),
        ("bias", "own", False, False, SAMPLES, SAMPLES),
        ("bias", "keys", False, True, 1, 1),
        ("mask", "own", True, False, 1, 1),
        ("sinks", "sinks", False, False, 1, 1),
        ("sinks", "sinks", False, True, 1, SAMPLES),
        ("alibi_slopes", "slopes", True, False, 1, 1),
        ("q_segment_ids", "ids", True, False, 1, 1),
    ],
)
def test_per_sample_gradients_fold_into_the_batch(
    portable, argument, kind, is_batched, is_learned, forwards, backwards
):
    """Unless a matrix would be repeated, or one gradient would serve several samples."""
    tensors = {name: make("rows", SAMPLES).movedim(0, 1) for name in "qkv"}
    dims = dict.fromkeys("qkv", 1) | {argument: 0 if is_batched else None}
    tensors[argument] = make(kind, *[SAMPLES] * is_batched)
    if argument == "mask":
        tensors["mask"] = (tensors["mask"] > 0) | torch.eye(LENGTH, dtype=torch.bool, device=DEVICE)
    if argument == "q_segment_ids":
        tensors["kv_segment_ids"], dims["kv_segment_ids"] = make("ids"), None
    learned = {"q", "k", "v", *[argument] * is_learned}

    def split(named):
        return tuple(
            {name: each for name, each in named.items() if (name in learned) == side} for side in (True, False)
        )

    got, expected = (vmap(grad(loss_of(each)), split(dims))(*split(tensors)) for each in (ours, plainly))
    assert_close(got, expected)
    assert_counts(portable, forwards, backwards, bias_gradient=backwards * ("bias" in learned))


@pytest.mark.parametrize("kind", ["own", "shared"])
def test_vmap_keeps_the_layout_and_an_ordinary_backward(portable, kind):
    q, k, v, bias = make("rows").requires_grad_(), make("rows", SAMPLES), make("rows"), make(kind, SAMPLES)
    got, expected = (vmap(lambda k, bias, f=f: f(q, k, v, bias=bias)[0])(k, bias) for f in (ours, plainly))
    assert got.is_contiguous()
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), q)) for out in (got, expected)))
    calls = 1 if kind == "own" else SAMPLES
    assert_counts(portable, forward=calls, backward=calls)


def test_vmap_over_sequences_and_pages(portable):
    args = arguments("paged", [3], [7], dim=DIM, dtype=torch.float32, page_size=4)
    q, used = args.pop("q").requires_grad_(), ints([[7], [2]])
    del args["seqused_k"]
    got = vmap(lambda q, used: gemsattn.attention(q, **args, seqused_k=used))(q.expand(2, *q.shape), used)
    expected = torch.stack([gemsattn.attention(q, **args, seqused_k=each) for each in used])
    assert_close(*((out, torch.autograd.grad(out.sin().sum(), q)) for out in (got, expected)))
    with torch.no_grad():
        assert_close(vmap(lambda used: gemsattn.attention(q, **args, seqused_k=used))(used), expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_per_sample_dropout(portable, randomness):
    q, k, v = (make("rows") for _ in range(3))

    def loss(v):
        out = gemsattn.attention(q, k, v, dropout_p=0.5)
        return out.square().sum() / 2, out

    dv, out = vmap(grad(loss, has_aux=True), randomness=randomness)(v.expand(2, *v.shape))
    assert torch.equal(*out) == (randomness == "same")
    for sample in range(2):
        assert_one_pattern(out[sample], v, dv[sample])
    assert_counts(portable, forward=2, backward=2)


def of_few_numbers(function, tensors):
    """A function from five numbers, one for each input, to two."""

    def scaled(factors):
        out, lse = function(
            **{name: each * factor for (name, each), factor in zip(tensors.items(), factors, strict=True)}
        )
        return torch.stack([out.sin().mean(), lse.cos().mean()])

    return scaled


@pytest.mark.parametrize(
    ("transform", "kernel"),
    [
        (jacfwd, "tangent"),
        (jacrev, "backward"),
        (hessian, "tangent"),
        (lambda f: jacrev(jacrev(f)), "backward"),
        (lambda f: jacrev(jacfwd(f)), "tangent"),
        (lambda f: jacfwd(jacfwd(f)), None),
    ],
    ids=["jacfwd", "jacrev", "hessian", "jacrev of jacrev", "jacrev of jacfwd", "jacfwd of jacfwd"],
)
def test_jacobians_and_second_derivatives(portable, transform, kernel):
    tensors = {name: make("rows")[:1] for name in "qkv"} | {"bias": make("shared"), "sinks": make("sinks")}
    factors = floats(5) / 4 + 1
    assert_close(*(transform(of_few_numbers(each, tensors))(factors) for each in (ours, plainly)))
    kernels = gemsattn.stats().kernels
    assert f"portable {kernel}" in kernels if kernel else not kernels


def test_jacfwd_runs_one_tangent_pass_for_all_columns(portable):
    tensors = {name: make("rows") for name in "qkv"}
    assert_close(*(jacfwd(of_few_numbers(each, tensors))(floats(3) * 0 + 1) for each in (ours, plainly)))
    assert_counts(portable, forward=1, tangent=1)


def test_a_compiled_step_with_a_tangent_and_a_backward(portable):
    def step(function, q, k, v):
        (out, lse), (tout, tlse) = jvp(lambda q, k: function(q, k, v), (q, k), (k, v))
        return (out - tout.detach()).square().sum() + (lse * tlse.detach()).sum()

    torch.compiler.reset()
    qkv = [make("rows").requires_grad_() for _ in range(3)]
    compiled = size(lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"), compile_whole)(step)
    assert_close(*((loss, torch.autograd.grad(loss, qkv)) for loss in (compiled(ours, *qkv), step(plainly, *qkv))))
    assert_counts(portable, forward=1, backward=1, tangent=1)


def test_compiled_per_sample_gradients(portable):
    torch.compiler.reset()
    tensors = {name: make("rows", SAMPLES) for name in "qkv"}
    got = torch.compile(vmap(grad(loss_of(ours))), fullgraph=True, backend="aot_eager")(tensors, {})
    assert_close(got, vmap(grad(loss_of(plainly)))(tensors, {}))
    assert_counts(portable, forward=1, backward=1)


def test_score_and_mask_functions(portable):
    tensors, table = {name: make("rows") for name in "qkv"}, floats(LENGTH)
    distance = torch.arange(LENGTH, device=DEVICE)[:, None] - torch.arange(LENGTH, device=DEVICE)

    def with_functions(table, q, k, v):
        def score_mod(score, _b, _h, row, column):
            return 2 * score + table[(row - column).abs()]

        return ours(q, k, v, score_mod=score_mod, mask_mod=lambda _b, _h, row, column: row >= column)

    def with_matrices(table, q, k, v):
        return plainly(2 * q, k, v, distance >= 0, table[distance.abs()])

    def results(function):
        tangents = jvp(lambda named: function(table, **named), (tensors,), (tensors,))
        samples = {name: torch.stack([each, -each]) for name, each in tensors.items()}
        return tangents, vmap(grad(loss_of(function)), (0, None))(samples, {"table": table})

    assert_close(results(with_functions), results(with_matrices))
    assert_counts(portable, forward=3, backward=2, tangent=1)
    with pytest.raises(NotImplementedError, match="score_mod or mask_mod captures has a tangent"):
        jvp(lambda table: with_functions(table, **tensors), (table,), (table,))
