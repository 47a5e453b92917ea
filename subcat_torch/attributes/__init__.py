"""Texture attributes (words): describe images, search by them, and plan their annotation."""
