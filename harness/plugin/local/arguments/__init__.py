"""Sending a test's arguments to the ranks, and warning of what a copy loses."""
