"""What all protocols use to read requests and write replies."""
