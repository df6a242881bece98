"""These modules find the files in a request, and turn a PDF's pages into what a model can read."""
