"""What all reading and writing of files shares: encodings, limits, and safe replacing."""
