"""Batches of requests in no protocol's terms: their lines, their progress and their results."""
