"""The stream adapter actor: step frames in, wire bytes out."""
