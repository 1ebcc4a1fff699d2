"""Finding the marked tests, and the worlds that each runs in."""
