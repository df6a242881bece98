"""Responses, conversations, files and batches, in SQLite or PostgreSQL."""
