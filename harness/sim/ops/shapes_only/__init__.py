"""Ops under ``shapes_only``: those on small tensors are computed, and the rest only planned.

``running`` decides which. ``guesses`` makes up the results of an op that is skipped, and
``indexing`` has the ops for which the values of masks and indexes matter.
"""
