"""The sockets that tokens travel on: replica to adapter, and adapter to ingress."""
