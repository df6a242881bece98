"""The ingress's connection to its stream adapter."""
