import json
import sys
import types

import pytest
import torch

import gemsattn
from gemsattn.tools.bench import decoding, selection
from gemsattn.tools.cli import main
from tests.helpers import ON_GPU


def smoke(capsys, name, *rivals, status=0):
    assert main(["bench", "--smoke", "--json", "--rows", name, "--rivals", *rivals]) == status
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    return row


class FakeFlashInfer:
    """Decodes from FlashInfer's lists of pages, and only with tensor cores."""

    def __init__(self, _workspace, _layout, use_tensor_cores):
        if not use_tensor_cores:
            raise RuntimeError("Ninja build failed\nand more")

    def plan(self, offsets, pages, last_page_lengths, *_, **__):
        assert offsets.dtype == pages.dtype == last_page_lengths.dtype == torch.int32
        self.sequences = list(zip(pages.split(offsets.diff().tolist()), last_page_lengths.tolist(), strict=True))

    def run(self, q, caches):
        outs = []
        for query, (pages, last) in zip(q, self.sequences, strict=True):
            k, v = (torch.cat([*cache[pages[:-1]], cache[pages[-1], :last]])[:, 0].float() for cache in caches)
            outs.append((query.float() @ k.T * k.shape[1] ** -0.5).softmax(1) @ v)
        return torch.stack(outs).to(q.dtype)


@pytest.mark.parametrize(
    ("name", "baseline"),
    [
        ("decode-64-paged", "our dense"),
        ("decode-skewed-graph", "our eager call"),
        ("decode-skewed-mask", "our even, by bytes"),
        ("decode-skewed-mixed", "our two calls"),
    ],
)
def test_decoding_is_timed_against_a_named_baseline(name, baseline, capsys):
    row, runs = smoke(capsys, name), ON_GPU or name != "decode-skewed-graph"
    assert (row["baseline"], list(row["seconds"])) == (baseline, [baseline, *["gemsattn"] * runs])
    assert row["notes"] == ({} if runs else {"gemsattn": "a CUDA graph needs a GPU"})


def test_the_skewed_batch_has_two_long_sequences_among_short_ones():
    (row,) = selection.select(["decode-skewed"])
    *short, second, longest = sorted(row.skewed)
    assert (len(short), second, longest) == (62, 32768, 65536)
    assert 256 <= short[0] < short[-1] <= 1840


def test_skewed_lengths_are_compared_by_bytes_and_a_rival_may_fail_in_one_setting(capsys, monkeypatch):
    flashinfer = types.SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=FakeFlashInfer)
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer)
    monkeypatch.setattr(decoding, "gpu_seconds", lambda *_: 1.0)
    row = smoke(capsys, "decode-skewed", "flashinfer")
    assert row["seconds"] == {"our even, by bytes": (43 + 5) / 64, "gemsattn": 1.0, "flashinfer": 1.0}
    assert row["notes"] == {"flashinfer": "Ninja build failed"}


def test_latent_attention_is_timed_without_flashmla(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_mla", None)
    row = smoke(capsys, "decode-mla-128-q2", "flashmla")
    assert (row["baseline"], list(row["seconds"]), list(row["notes"])) == ("flashmla", ["gemsattn"], ["flashmla"])


def test_a_call_that_drops_a_key_is_not_timed(capsys, monkeypatch):
    def misread(*args, seqused_k, **options):
        return gemsattn.flash_attn_varlen_func(*args, seqused_k=seqused_k - 1, **options)

    monkeypatch.setattr(decoding, "flash_attn_varlen_func", misread)
    row = smoke(capsys, "decode-skewed-mixed", status=1)
    assert row["notes"]["gemsattn"].startswith("WRONG: out is off by")
    assert list(row["seconds"]) == ["our two calls"]
