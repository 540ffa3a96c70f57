"""Models in llama.cpp's format."""
