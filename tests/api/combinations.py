"""Arguments for `attention`, and what they mean: sequence by sequence, with no code of the package."""

import itertools
import math

import torch

import gemsattn
from gemsattn.api.attention import translate
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8
from tests.backends.checks import fences
from tests.helpers import DEVICE, HALF, next_dropout, preferring, randn, size
from tests.sequences import make_call

LAYOUTS = ("dense", "packed", "cached", "paged", "packed on a cache", "packed on pages")
LEARNED = ("q", "k", "v", "bias", "sinks")
_WITH_TABLE = (*LEARNED, "table")


def arguments(layout, lens_q, lens_k, **options):
    """NaN lies wherever no sequence does. A dense side takes the first of its lengths."""
    keys = {"packed on a cache": "cached", "packed on pages": "paged"}.get(layout, layout)
    queries = "packed" if "packed" in layout else "dense"
    lens_q = lens_q if queries == "packed" else lens_q[:1] * len(lens_q)
    params = make_call(
        lens_q, lens_k[:1] * len(lens_k) if keys == "dense" else lens_k, keys, queries=queries, **options
    )
    q, k, v = (tensor.transpose(1, 2) for tensor in params.qkv)
    args = {"q": q, "k": k, "v": v}
    if (where := params.query_sequences) is not None:
        args |= {"q": q[0], "cu_seqlens_q": where.offsets, "max_seqlen_q": where.max_length}
    if (where := params.key_sequences) is not None:
        args |= {"seqused_k": where.used, "leftpad_k": where.leftpad, "block_table": where.block_table}
    if keys == "packed":
        args |= {"k": k[0], "v": v[0], "cu_seqlens_k": where.offsets, "max_seqlen_k": where.max_length}
    return {name: value for name, value in args.items() if value is not None}


def score_shape(args):
    q, k = args["q"], args["k"]
    batch = len(args["cu_seqlens_q"]) - 1 if q.dim() == 3 else len(q)
    capacity = k.shape[1] * (args["block_table"].shape[1] if "block_table" in args else 1)
    return batch, q.shape[-2], args.get("max_seqlen_q", q.shape[1]), args.get("max_seqlen_k", capacity)


def id_shapes(args):
    batch, _, len_q, len_k = score_shape(args)
    return [args[name].shape[:1] if args[name].dim() == 3 else (batch, n) for name, n in (("q", len_q), ("k", len_k))]


def with_table(table):
    """The `score_mod` for which an argument "table" stands."""
    return lambda score, b, h, q_idx, kv_idx: score * (1 + b / 8) + table[h, (kv_idx - 2 * q_idx) % table.shape[1]]


def keywords(args):
    others = {name: value for name, value in args.items() if name != "table"}
    return others | {"score_mod": with_table(args["table"])} if "table" in args else others


def _part(args, offsets, index):
    return slice(*args[offsets][index : index + 2].tolist()) if offsets in args else index


def _block(matrix, batch, rows, columns):
    matrix = matrix[(None,) * (4 - matrix.dim())]
    matrix = matrix[batch if len(matrix) > 1 else 0]
    return matrix[:, rows if matrix.shape[1] > 1 else slice(1), columns if matrix.shape[2] > 1 else slice(1)]


def _operand(args, name, rows, batch, dtype):
    """`(H, L, D)`"""
    heads = args["q"].shape[-2]
    rows = rows.repeat_interleave(heads // rows.shape[1], 1).transpose(0, 1)
    if (descale := args.get(f"{name}_descale")) is not None:
        rows = rows * descale[batch].repeat_interleave(heads // descale.shape[1])[:, None, None]
    return rows.to(dtype)


def _one_sequence(args, batch, dtype, keep):
    queries, stored = _part(args, "cu_seqlens_q", batch), _part(args, "cu_seqlens_k", batch)
    keys = slice(*(args[name][batch].item() if name in args else None for name in ("leftpad_k", "seqused_k")))

    def key_rows(tensor):
        if "block_table" in args:
            return tensor[args["block_table"][batch].clamp(max=len(tensor) - 1).long()].flatten(0, 1)[keys]
        return tensor[stored][keys]

    q = _operand(args, "q", args["q"][queries], batch, dtype)
    k, v = (_operand(args, name, key_rows(args[name]), batch, dtype) for name in "kv")
    (heads, len_q, dim), len_k = q.shape, k.shape[1]
    block = batch, slice(len_q), slice(keys.start, (keys.start or 0) + len_k)
    distance = torch.arange(len_k, device=DEVICE) - torch.arange(len_q, device=DEVICE)[:, None]
    distance = distance - (0 if args.get("causal") == "top_left" else len_k - len_q)

    scores = q @ k.mT * args.get("scale", dim**-0.5)
    if cap := args.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if "alibi_slopes" in args:
        scores = scores - args["alibi_slopes"].expand(batch + 1, -1)[batch, :, None, None] * distance.abs()
    position = (
        batch,
        *(torch.arange(n, device=DEVICE).view(-1, *[1] * axis) for n, axis in ((heads, 2), (len_q, 1), (len_k, 0))),
    )
    if "table" in args:
        scores = with_table(args["table"])(scores.to(torch.promote_types(dtype, torch.float32)), *position)
    if "bias" in args:
        scores = scores + _block(args["bias"], *block)
    left, right = (math.inf if side is None else side for side in args.get("window", (None, None)))
    visible = (distance >= -left) & (distance <= (0 if args.get("causal") else right))
    if "mask" in args:
        visible = visible & _block(args["mask"], *block)
    if mask_mod := args["block_mask"].mask_mod if "block_mask" in args else args.get("mask_mod"):
        visible = visible & mask_mod(*position)
    if "q_segment_ids" in args:
        ids = args["q_segment_ids"][queries][:, None]
        visible = visible & (ids == args["kv_segment_ids"][stored][keys]) & (ids >= 0)
    scores = scores.masked_fill(~visible, -math.inf)
    if (sinks := args.get("sinks")) is not None:
        sinks = sinks[:, None] if sinks.dim() == 1 else sinks
        scores = torch.cat([scores, sinks[:, None].expand(heads, len_q, -1)], 2)
    empty = (scores == -math.inf).all(2)
    scores = scores.masked_fill(empty[..., None], 0)
    weights = scores.softmax(2)[..., :len_k].masked_fill(empty[..., None], 0).to(dtype)
    if keep is not None:
        weights = weights * keep[batch, :, :len_q, :len_k] / (1 - args["dropout_p"])
    return (weights @ v).transpose(0, 1), scores.logsumexp(2).masked_fill(empty, -math.inf)


def plainly(args, dtype, keep=None):
    outs, lses = zip(*(_one_sequence(args, batch, dtype, keep) for batch in range(score_shape(args)[0])), strict=True)
    if "cu_seqlens_q" not in args:
        return torch.stack(outs), torch.stack(lses)
    margins = args["cu_seqlens_q"][0].item(), len(args["q"]) - args["cu_seqlens_q"][-1].item()
    pad = torch.nn.functional.pad
    return pad(torch.cat(outs), (0, 0, 0, 0, *margins)), pad(torch.cat(lses, 1), margins, value=-math.inf)


def _with_leaves(args, learned, dtype=None):
    """In `dtype`, a float32 bias or sink stays at least that."""

    def converted(name):
        tensor = args[name].detach()
        wide = dtype if name in "qkv" or dtype is None else torch.promote_types(dtype, tensor.dtype)
        return tensor.to(wide or tensor.dtype).requires_grad_(name in learned)

    return args | {name: converted(name) for name in _WITH_TABLE if name in args}


def _incoming(results, sources):
    """A sink's gradient is a number or two. The largest error of so few says little, so several are drawn."""
    repeats = size(3, 8) if any(source.numel() < 32 for source in sources) else 1
    return [[randn(*result.shape, dtype=result.dtype) for result in results] for _ in range(repeats)]


def _differentiated(results, sources, incoming):
    def gradients(given):
        given = [grad.to(like) for grad, like in zip(given, results, strict=False)]
        return torch.autograd.grad(results[: len(given)], sources, given, retain_graph=True)

    return [torch.stack(grads) for grads in zip(*map(gradients, incoming), strict=True)] if sources else []


def _expected_kernels(backend, args, learned):
    """What the Gluon kernels decline goes to the portable ones."""
    is_float8, has_cache = args["k"].dtype == FLOAT8, "seqused_k" in args and "cu_seqlens_k" not in args
    stays_float8 = is_float8 and not learned and not args.get("dropout_p")
    is_hopper = backend == "hopper"
    forward = "portable" if stays_float8 or (is_hopper and "mask" in args and "bias" in args) else backend
    declined = is_hopper and (has_cache or ("bias" in args and "cu_seqlens_q" in args))
    if args.get("deterministic"):
        declined = declined or not is_hopper or "bias" in args or "cu_seqlens_q" in args
    has_backward = bool(set(learned) - {"bias", "table"})
    return {f"{forward} forward", *[f"{'portable' if declined else forward} backward"] * has_backward}


def check_attention(backend, args, backward=True, through_lse=True):
    """Holds the output, the log-sum-exp and all gradients to the promised accuracy. Returns the first two."""
    learned = [name for name in _WITH_TABLE if backward and name in args and args[name].dtype != FLOAT8]
    dtype = HALF if args["q"].dtype == FLOAT8 else args["q"].dtype
    keep = None
    if probability := args.get("dropout_p"):
        options = {
            name: value
            for name, value in args.items()
            if name not in ("deterministic", "table", "mask_mod", "block_mask")
        }
        keep = reference.kept(translate(**options), next_dropout(probability))
    gemsattn.reset_stats()
    with preferring(backend), fences():
        ours = _with_leaves(args, learned)
        out, lse = gemsattn.attention(**keywords(ours), return_lse=True)
        sources = [ours[name] for name in learned]
        incoming = _incoming((out, lse)[: 1 + through_lse], sources)
        got = [out, *_differentiated((out, lse), sources, incoming)]
    assert gemsattn.stats().kernels.keys() - {"portable bias gradient"} == _expected_kernels(backend, args, learned)

    expected = []
    for precision in (torch.float64, dtype):
        plain = _with_leaves(args, learned, precision)
        results = plainly(plain, precision, keep)
        expected.append([results[0], *_differentiated(results, [plain[name] for name in learned], incoming)])
        if precision == torch.float64:
            exact_lse = results[1].detach().float()
    names = [f"d{name}" for name in learned]
    found = reference.compare(got, *expected, names)
    assert not found, f"{found} with {[(name, getattr(value, 'shape', value)) for name, value in args.items()]}"
    # A GPU's fast tanh has about 11 bits, and a gradient or dropout needs fp8 rounded to 16.
    is_coarse = dtype != torch.float32 and "softcap" in args
    is_rounded = args["k"].dtype == FLOAT8 and (learned or keep is not None)
    tolerance = 2e-2 if is_rounded else 2e-3 if is_coarse else 3e-5
    torch.testing.assert_close(
        lse, exact_lse, atol=tolerance * max(1, exact_lse.nan_to_num(0, 0, 0).abs().max()), rtol=0
    )
    return out, lse


def runs(shape, ids, longest):
    """Segment ids in runs of random length."""
    total = math.prod(shape)
    lengths = torch.randint(1, longest + 1, (total,)).tolist()
    values = itertools.chain.from_iterable([ids[i % len(ids)]] * n for i, n in enumerate(lengths))
    return torch.tensor(list(itertools.islice(values, total)), dtype=torch.int32, device=DEVICE).view(shape)
