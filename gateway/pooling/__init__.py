"""Embeddings and rerank: routes whose model gives one vector for each input, and no stream."""
