"""The ingress deployment, which HTTP and Python callers reach."""
