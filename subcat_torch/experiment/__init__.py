"""Run a protocol on a dataset and write its results."""
