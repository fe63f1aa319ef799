"""Conformal prediction intervals and sets for a fitted ensemble."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from dynens.fusion.base import FusionOutput
from dynens.fusion.module import Fitted


class ConformalPredictor(Fitted):
    """Holds one `ConformalQuantiles` for each of a fusion's calibration variants."""

    calibrations: nn.ModuleList

    def forward(self, features: Tensor, outputs: Tensor, fused: FusionOutput, coverage: float) -> Tensor:
        """Compute (n, 2) intervals or (n, C) sets, each from the calibration of the sample's variant."""
        arguments = features, outputs, fused.prediction, coverage
        if fused.variant_indices is None:
            return self.calibrations[0](*arguments)
        first_variant, *other_variants = fused.variant_indices.unique().tolist()
        result = self.calibrations[first_variant](*arguments)
        for variant in other_variants:
            is_variant = fused.variant_indices[:, None] == variant
            result = torch.where(is_variant, self.calibrations[variant](*arguments), result)
        return result


def check_coverage(coverage: Any, conformal: ConformalPredictor | None) -> None:
    if not (isinstance(coverage, Real) and 0 < float(coverage) < 1):
        raise ValueError(f"coverage must be a float in (0, 1), such as 0.9; got {coverage!r}.")
    if conformal is None:
        raise ValueError(
            "This model was saved by dynens 0.1.0. It must be fitted again to give intervals or sets."
        )
