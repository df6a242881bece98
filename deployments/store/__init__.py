"""Stored responses, in SQLite or PostgreSQL."""
