"""Features plus classifier, with their settings and file format."""
