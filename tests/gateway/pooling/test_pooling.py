"""Embedding and rerank requests, as token ids."""

import struct
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway import GatewayError
from gateway.pooling.batch import Pooled
from gateway.pooling.inputs import InputBuilder
from gateway.preprocess.limits import ModelFacts
from gateway.protocols import operation_named
from tests.support.retrieval import RERANKER, tokenizer_of
from tests.support.tiny_model import SMOL

FACTS = ModelFacts(window=16, vocab_size=30522, slots=1)
words = st.lists(st.sampled_from(["Tea", "unfathomably", "é", "🦙", ","]), min_size=1, max_size=20).map(" ".join)


@cache
def builder(takes_pairs):
    return InputBuilder(tokenizer_of(RERANKER), takes_pairs)


def inputs(kind, facts=FACTS, **request):
    batch = operation_named(kind).read_batch({"model": "m", **request})
    return [each for shard in builder(kind == "rerank").shards(batch, facts) for each in shard]


def test_a_token_that_only_the_tokenizer_knows_is_refused():
    (highest_id,) = tokenizer_of(RERANKER).encode("tea", add_special_tokens=False)
    assert inputs("rerank", ModelFacts(16, highest_id + 1, 1), query="a", documents=["tea"])
    with pytest.raises(GatewayError, match=f"documents.*the token {highest_id}"):
        inputs("rerank", ModelFacts(16, highest_id, 1), query="a", documents=["tea"])


@given(words, words)
def test_a_pair_is_transformers_own(query, document):
    (pair,) = inputs("rerank", ModelFacts(512, 30522, 1), query=query, documents=[document])
    expected = tokenizer_of(RERANKER)(query, document)
    assert (pair.token_ids, pair.second_segment) == (expected["input_ids"], expected["token_type_ids"].index(1))
    (cut,) = inputs("rerank", query=query, documents=[document], truncate=True)
    assert (len(cut.token_ids), cut.token_ids.count(102)) == (min(len(pair.token_ids), 16), 2)
    assert cut.token_ids[cut.second_segment - 1 :][:2] == pair.token_ids[pair.second_segment - 1 :][:2]


@given(words)
def test_a_truncated_text_is_transformers_own(text):
    expected = tokenizer_of(RERANKER).encode(text, truncation=True, max_length=16)
    for asked in [{"truncate": True}, {"truncate": "END"}, {"truncation": True}, {"truncate_prompt_tokens": -1}]:
        assert inputs("embeddings", input=text, **asked)[0].token_ids == expected
    assert inputs("embed_content", content={"parts": [{"text": text}]}, autoTruncate=True)[0].token_ids == expected


def test_the_end_can_be_kept_and_the_length_chosen():
    (kept,) = inputs("embeddings", input="a b c d", truncate_prompt_tokens=4, truncation_side="left")
    assert kept.token_ids == tokenizer_of(RERANKER).encode("c d")
    assert inputs("embeddings", input=[101, *range(2000, 2020), 102], truncate="START")[0].token_ids == [
        101,
        *range(2006, 2020),
        102,
    ]


@pytest.mark.parametrize("token_ids", [[15339, 1917], [15339], [101, 7592], [7592, 2088, 102]])
def test_token_ids_need_the_models_special_tokens_or_its_setting(token_ids):
    with pytest.raises(GatewayError, match="check_embedding_ctx_length=False"):
        inputs("embeddings", input=token_ids)
    batch = operation_named("embeddings").read_batch({"model": "m", "input": token_ids})
    ((taken,),) = InputBuilder(tokenizer_of(RERANKER), False, takes_any_ids=True).shards(batch, FACTS)
    assert taken.token_ids == token_ids


def test_the_tokenizers_own_ids_are_taken():
    token_ids = tokenizer_of(RERANKER).encode("hello world")
    assert inputs("embeddings", input=token_ids)[0].token_ids == token_ids


@pytest.mark.parametrize(
    ("kind", "fields", "advice"),
    [
        ("embeddings", {"input": [15339, 1917]}, "token_input"),
        ("rerank", {"query": "a", "documents": ["b"]}, "classify"),
    ],
)
def test_a_tokenizer_that_adds_no_tokens_takes_neither_ids_nor_pairs(kind, fields, advice):
    batch = operation_named(kind).read_batch({"model": "m", **fields})
    with pytest.raises(GatewayError, match=advice):
        InputBuilder(tokenizer_of(SMOL), kind == "rerank").shards(batch, FACTS)


def test_a_typed_separator_does_not_split_a_pair():
    assert inputs("rerank", query="a", documents=["b [SEP] c"])[0].token_ids.count(102) == 2


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("embeddings", {"input": ["a", "a " * 15]}, "input[1]"),
        ("embeddings", {"input": ["a", ""]}, "input[1]"),
        ("embeddings", {"input": [30522]}, "input"),
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a"] * 2049}, "input"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("embeddings", {"input": "a", "normalize": False}, "normalize"),
        ("embeddings", {"input": "a", "truncate": []}, "truncate"),
        ("batch_embed_contents", {"requests": [{"content": "a"}, {"content": "a " * 15}]}, "requests[1].content"),
        ("rerank", {"query": "a", "documents": ["a", "a " * 13]}, "documents[1]"),
        ("rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents[0]"),
        ("rerank", {"documents": ["a"]}, "query"),
    ],
)
def test_a_refusal_names_the_item(kind, fields, param):
    with pytest.raises(GatewayError) as raised:
        inputs(kind, **fields)
    assert (raised.value.status, raised.value.param, f"'{param}'" in raised.value.message) == (400, param, True)


def test_documents_are_ranked_by_their_fields_and_come_back_whole():
    documents = ["plain", {"title": "Tea", "text": "Green", "id": 7}]
    batch = operation_named("rerank").read_batch(
        {"model": "m", "query": "a", "documents": documents, "rank_fields": ["title", "text"]}
    )
    assert [item.content for item in batch.items] == ["text: plain", "title: Tea\ntext: Green"]
    assert batch.body(Pooled([struct.pack("<f", score) for score in (-1, 2)], 9, []))["results"] == [
        {"index": 1, "relevance_score": 2, "document": documents[1]},
        {"index": 0, "relevance_score": -1, "document": {"text": "plain"}},
    ]


def test_a_ranked_field_need_not_be_a_string():
    request = {
        "model": "m",
        "query": "a",
        "documents": [{"title": "Tea", "year": 1999}],
        "rank_fields": ["title", "year"],
    }
    assert operation_named("rerank").read_batch(request).items[0].content == "title: Tea\nyear: 1999"
