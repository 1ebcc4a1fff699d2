"""Device and pinned memory: storages over host bytes, and how much each device holds."""
