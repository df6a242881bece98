"""The rate limits of API keys, which all ingress replicas share."""
