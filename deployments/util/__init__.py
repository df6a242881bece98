"""Small helpers that every process uses."""
