"""JSON Schemas: their plain form for a grammar, and the check of a finished reply."""
