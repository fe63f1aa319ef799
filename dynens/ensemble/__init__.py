"""Fitting an ensemble, and predicting with it, as plain functions."""
