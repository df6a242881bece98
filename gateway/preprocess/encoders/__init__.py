"""These renderers write the chats of families that have no template, and whose own renderer is the model's code.

With them, such a model needs no `trust_remote_code` for its chats.
"""
