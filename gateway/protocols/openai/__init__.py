"""OpenAI's Chat and Completions protocols."""
