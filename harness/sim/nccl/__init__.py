"""Simulated NCCL: its groups, rules, streams and works. gloo moves the bytes."""
