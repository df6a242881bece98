"""From engine chunks to wire bytes: detokenize, parse, hold back stop strings, write."""
