"""Compiles each new grammar in a sandbox before an engine sees it."""
