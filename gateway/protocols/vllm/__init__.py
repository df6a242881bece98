"""The routes that only vLLM's server has."""
