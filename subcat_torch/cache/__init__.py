"""Computed results on disk, in immutable shards."""
