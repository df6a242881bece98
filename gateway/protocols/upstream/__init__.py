"""What all protocols use to call an upstream and read its reply."""
