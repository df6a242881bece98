"""The HTTP side of the ingress: its routes, and how replies and errors are sent."""
