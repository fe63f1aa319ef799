"""Numeric encoding of features and targets. This package does not import torch."""
