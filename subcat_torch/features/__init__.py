"""Images to vectors, with the cache."""
