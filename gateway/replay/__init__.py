"""A replay runs captured requests on another model, and compares its replies with the captured ones."""
