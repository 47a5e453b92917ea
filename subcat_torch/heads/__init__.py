"""Feature vectors to predictions. Equation numbers are those of Song et al."""
