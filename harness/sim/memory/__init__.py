"""Device and pinned memory: storages over host bytes, the caching allocator, and what it holds."""
