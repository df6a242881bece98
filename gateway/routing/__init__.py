"""Which replica a request should go to."""
