"""How each model family writes calls and reasoning. The knowledge is vLLM's; the `vllm_` modules import it."""
