"""A capture is a request and its reply, as the model saw and wrote them, in Chat's form whatever their protocol."""
