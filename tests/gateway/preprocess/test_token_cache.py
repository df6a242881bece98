"""The cache of tokenized pieces never changes an id."""

import tracemalloc
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from gateway import Preprocessor
from gateway.preprocess import prompts, token_cache
from gateway.preprocess.token_cache import TokenCache
from tests.support.replies import user
from tests.support.tokenizers import KINDS, tokenizer_of_kind

TEMPLATE = "{% for m in messages %}{{ m.content }}<t>{{ m.content }}[e]{% endfor %} x"
WORDS = ["a", "b", " ", "  ", "\n", "<", ">", "t", "[", "e]", "é", "<t>", "[e]", "＜t＞", "<|im_end|>", "<|turn|>"]
# The normalizer and the pre-tokenizer of each family.
STYLES = {
    "byte-level": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "byte-level, prefix space": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "sentencepiece, first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "sentencepiece, always": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "sentencepiece, legacy": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
}
FLAGS = ["lstrip", "rstrip", "single_word", "normalized"]
flags = st.sets(st.sampled_from(FLAGS), max_size=2)
others = st.dictionaries(st.sampled_from(["a<", "<t>a", "<t", ">[", " <t>", "b", "  ", "t>["]), flags, max_size=2)
texts = st.lists(st.lists(st.sampled_from(WORDS), max_size=5).map("".join), min_size=1, max_size=8)


@pytest.fixture(autouse=True, scope="module")
def however_short():
    with patch.object(prompts, "_WORTH_CACHING", 0), patch.object(token_cache, "_RUN_CHARACTERS", 20):
        yield


def tokenizer_with(style, added, kind=PreTrainedTokenizerFast, dropout=None, **options):
    merges = [("a", "b"), ("▁", "a"), ("Ġ", "a"), ("▁", "▁"), ("Ġ", "Ġ"), ("<", "t"), ("a", "<"), ("▁", "<")]
    letters = sorted({*pre_tokenizers.ByteLevel.alphabet(), *"▁ \n＜＞", *map("".join, merges)})
    backend = Tokenizer(models.BPE({each: place for place, each in enumerate(letters)}, merges, dropout=dropout))
    backend.normalizer, backend.pre_tokenizer = STYLES[style]
    for text, on in added.items():
        backend.add_tokens([AddedToken(text, special=text == "<t>", **{flag: flag in on for flag in FLAGS})])
    return kind(tokenizer_object=backend, chat_template=TEMPLATE, **options)


def ids(preprocessor, texts, **fields):
    messages = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]
    return preprocessor.prepare({"model": "m", "messages": messages, **fields}).token_ids


def check_every_turn(cached, texts):
    for turn in range(1, len(texts) + 1):
        with patch.object(cached._model.prompts, "_pieces", None):
            expected = ids(cached, texts[:turn])
        assert ids(cached, texts[:turn]) == expected


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=60)
@given(turn=flags, end=flags, others=others, texts=texts)
@example(turn={"lstrip"}, end=set(), others={}, texts=["a "])
@example(turn={"single_word"}, end=set(), others={}, texts=[" a"])
@example(turn={"normalized"}, end=set(), others={}, texts=["a"])
@example(turn=set(), end=set(), others={"a<": set()}, texts=["a"])
@example(turn=set(), end=set(), others={"<t>a": {"lstrip"}}, texts=["a "])
def test_no_id_changes_whatever_the_added_tokens_are(style, turn, end, others, texts):
    check_every_turn(Preprocessor(tokenizer_with(style, {"<t>": turn, "[e]": end} | others)), texts)


@pytest.mark.parametrize("kind", KINDS)
def test_no_id_changes_over_many_conversations(kind):
    cached = Preprocessor(tokenizer_of_kind(kind))
    assert cached._model.prompts._pieces
    settings(max_examples=60)(given(texts)(lambda texts: check_every_turn(cached, texts)))()


class SeesTheWholeText(PreTrainedTokenizerFast):
    def _encode_plus(self, text, **options):
        return super()._encode_plus(text[::-1], **options)


@pytest.mark.parametrize("oddity", [{"dropout": 0.5}, {"split_special_tokens": True}, {"kind": SeesTheWholeText}])
def test_it_stays_off_where_it_cannot_be_exact(oddity):
    assert Preprocessor(tokenizer_with("byte-level", {"<t>": ()}))._model.prompts._pieces
    assert not Preprocessor(tokenizer_with("byte-level", {"<t>": ()}, **oddity))._model.prompts._pieces


def encoded_by(encode):
    return [text for call in encode.call_args_list for text in call.args[0]]


def test_a_next_turn_tokenizes_only_what_is_new_and_only_under_its_salt(smol):
    preprocessor = Preprocessor(smol)
    ids(preprocessor, ["one", "two", "three"])
    with patch.object(
        preprocessor._model.prompts, "_encode_all", wraps=preprocessor._model.prompts._encode_all
    ) as encode:
        ids(preprocessor, ["one", "two", "three", "four", "five"])
        assert encoded_by(encode) == ["<|im_start|>assistant\nfour", "<|im_start|>user\nfive"]
        preprocessor.prepare({"model": "m", "messages": user("one"), "cache_salt": "other"})
        assert "<|im_start|>user\none" in encoded_by(encode)


@pytest.mark.parametrize("length", [1, 500, 60_000])
def test_its_memory_is_bounded(length):
    def encode_all(pieces):
        return [[1000] * length for _ in pieces]

    cache = TokenCache(["<"], limit := 200_000)
    tracemalloc.start()
    for number in range(min(3000, 120_000 // length)):
        assert len(cache.encode(f"<{number}", encode_all, None)) == length
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < limit
