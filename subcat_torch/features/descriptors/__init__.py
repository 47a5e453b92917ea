"""Local descriptors: modules that map each image to many short vectors."""
