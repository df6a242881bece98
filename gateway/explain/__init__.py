"""This package explains a request after the fact: where its time went, and why its prompt was read again."""
