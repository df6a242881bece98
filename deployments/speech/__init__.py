"""Recordings are decoded in a sandbox, and stay on disk, so that a long one takes little memory."""
