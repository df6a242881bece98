"""From engine chunks to wire bytes: detokenize, hold back stop strings, write."""
