"""For each protocol, a repaired stream as neutral events."""
