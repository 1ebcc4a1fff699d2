"""Running a marked test on its ranks."""
