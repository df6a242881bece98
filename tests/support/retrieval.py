"""What transformers makes of the embedder and the reranker."""

from functools import cache

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.support.server import example_models

EMBEDDER, RERANKER = (model["source"] for model in example_models("retrieval")[:2])
tokenizer_of = cache(AutoTokenizer.from_pretrained)


@cache
def _model(kind, source):
    return kind.from_pretrained(source)


@torch.no_grad()
def reference_vectors(texts):
    inputs = tokenizer_of(EMBEDDER)(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    states = _model(AutoModel, EMBEDDER)(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1))


@torch.no_grad()
def reference_scores(query, documents):
    pairs = [(query, document) for document in documents]
    inputs = tokenizer_of(RERANKER)(pairs, padding=True, truncation=True, return_tensors="pt")
    return _model(AutoModelForSequenceClassification, RERANKER)(**inputs).logits[:, 0].tolist()


def least_cosine(vectors, texts):
    return torch.nn.functional.cosine_similarity(torch.tensor(vectors), reference_vectors(texts)).min().item()
