"""The one path that every op takes, in ``kernel``, and what its steps need."""
