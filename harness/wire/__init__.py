"""What travels between the driver and its ranks. Nothing here imports torch or pytest."""
