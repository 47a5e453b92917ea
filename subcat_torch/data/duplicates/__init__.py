"""Detect copies of an image, so that they are never on both sides of a split."""
