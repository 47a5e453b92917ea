"""Decoding, dataset layouts and downloads."""
