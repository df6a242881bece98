"""The vLLM replica: token ids in, token ids out."""
