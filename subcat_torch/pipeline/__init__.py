"""The loop from inputs to vectors, and the fit driver."""
