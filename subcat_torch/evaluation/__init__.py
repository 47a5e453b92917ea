"""Splits, folds and metrics as plain functions."""
