"""The local models and upstreams that the ingress can call."""
