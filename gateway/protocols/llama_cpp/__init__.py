"""llama.cpp's routes for code completion."""
