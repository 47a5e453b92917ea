"""File, text, thread and progress utilities."""
