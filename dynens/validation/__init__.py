"""Validation of user input: feature columns, targets and precomputed outputs. Does not import torch."""
