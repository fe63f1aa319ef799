"""Evaluation protocols, paired significance tests and the result of an evaluation."""

from dynens.evaluation.protocols import Protocol

__all__ = ["Protocol"]
