"""Mapping over nested lists, tuples and dicts."""

from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]
