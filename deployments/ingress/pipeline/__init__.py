"""The stages of a request that runs a model."""
