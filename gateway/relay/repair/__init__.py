"""For each protocol, what makes an upstream's reply well-formed."""
