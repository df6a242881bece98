"""These tell an operator what became of a request, and tell a client why its prompt has missed the cache."""
