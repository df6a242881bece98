"""From a conversation to token ids: render, tokenize, then fit to the model."""
