# The models of retrieval.py: raygate serve examples/retrieval.yaml
# On a machine with GPUs the three share one. With none, `gpus` has no effect.
models:
  - {name: embed, source: sentence-transformers/all-MiniLM-L6-v2, gpus: 0.2}
  - {name: rerank, source: cross-encoder/ms-marco-MiniLM-L6-v2, gpus: 0.2}
  - {name: chat, source: HuggingFaceTB/SmolLM2-135M-Instruct, gpus: 0.6}
