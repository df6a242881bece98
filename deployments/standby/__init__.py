"""A node's standby has imported Ray and vLLM, and holds no GPU. A replica that is forked from it skips those imports.

Serve's controller keeps a `Standby` actor on the node (`roster.py`), which runs the process (`fork_server.py`).
Ray starts a replica's worker through `launcher.py`, which asks that process for a fork.
"""
