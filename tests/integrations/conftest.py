import pytest

import gemsattn.integrations


@pytest.fixture(autouse=True, scope="session")
def _registered():
    gemsattn.integrations.transformers.register()


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of `gemsattn.attention`, which still runs."""
    from gemsattn.integrations.transformers import layer, packing, paged_cache

    recorded, attention = [], layer.attention

    def recording(q, k, v, **arguments):
        recorded.append({"q": q, "k": k, "v": v, **arguments})
        return attention(q, k, v, **arguments)

    monkeypatch.setattr(layer, "attention", recording)
    monkeypatch.setattr(packing, "attention", recording)
    monkeypatch.setattr(paged_cache, "attention", recording)
    return recorded
