"""Work that outlives its connection, or that takes several calls of a model."""
