"""Turn arguments into calls."""
