"""Learners, their out-of-fold outputs and the cache. Must not import torch, so that workers start fast."""
