"""raygate on Ray Serve. `deployments.app:build` and `deployments.client` are public; the rest is private."""
