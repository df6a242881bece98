"""For each protocol, a conversation as an upstream's request."""
