"""These store captures, and read them again."""
