"""Assertions about devices and values."""
