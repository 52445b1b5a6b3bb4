import random
from itertools import accumulate, pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from distsyn.data.pretraining import overlap
from distsyn.data.pretraining.overlap import NGRAM_LENGTH, TokenRegion, find_overlap

SEPARATOR_ID = 0


def build_cache(documents):
    token_ids = [token_id for document in documents for token_id in (*document, SEPARATOR_ID)][:-1]
    document_offsets = list(accumulate((len(document) + 1 for document in documents[:-1]), initial=0))
    tokens = np.array(token_ids, "<u2").view([("id", "<u2")])
    return SimpleNamespace(tokens=tokens, documents=np.array(document_offsets))


def iter_comparison_units(cache):
    """Yield the ids and the offsets of every n-gram and every short document."""
    token_ids = cache.tokens["id"].tolist()
    text_offsets = [offset for offset, token_id in enumerate(token_ids) if token_id != SEPARATOR_ID]
    for start in range(len(text_offsets) - NGRAM_LENGTH + 1):
        offsets = text_offsets[start : start + NGRAM_LENGTH]
        yield tuple(token_ids[offset] for offset in offsets), range(offsets[0], offsets[-1] + 1)
    for start, stop in pairwise([*cache.documents, len(token_ids)]):
        document = tuple(token_id for token_id in token_ids[start:stop] if token_id != SEPARATOR_ID)
        if len(document) < NGRAM_LENGTH:
            yield document, range(start, stop)


def find_shared_offsets(cache, other_cache):
    other_units = {token_ids for token_ids, _ in iter_comparison_units(other_cache)}
    return {offset for ids, offsets in iter_comparison_units(cache) if ids in other_units for offset in offsets}


@pytest.mark.parametrize("seed", range(10))
def test_hashing_finds_what_direct_comparison_finds(seed, monkeypatch):
    monkeypatch.setattr(overlap, "CHUNK_TOKENS", 50)
    monkeypatch.setattr(overlap, "_compute_powers", overlap._compute_powers.__wrapped__)
    rng = random.Random(seed)
    documents = [rng.choices(range(1, 50), k=rng.choice([1, 9, 31, 32, 33, 120])) for _ in range(12)]
    quoting_documents = [[7, *document, 7] for document in documents[:3]]
    train_cache = build_cache(rng.sample(documents[3:] + quoting_documents, 12))
    dev_cache = build_cache(documents[:7])

    dev_region = TokenRegion(dev_cache, 0, len(dev_cache.tokens))
    (train_spans,), dev_token_count = find_overlap([dev_region], [train_cache], np.array([SEPARATOR_ID]))

    train_offsets = [offset for start, stop in train_spans for offset in range(start, stop)]
    assert train_offsets == sorted(find_shared_offsets(train_cache, dev_cache))
    assert dev_token_count == len(find_shared_offsets(dev_cache, train_cache)) > 0
