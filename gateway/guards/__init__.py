"""This package finds the text in a request for its guards, and reads their answers."""
