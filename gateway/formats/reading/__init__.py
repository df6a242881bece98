"""Reads the tool calls in a model's output, for the formats that raygate knows."""
