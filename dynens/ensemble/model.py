"""The fitted state of an ensemble."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from dynens.data.schema import Schema
from dynens.ensemble.config import EnsembleConfig
from dynens.ensemble.conformal import ConformalPredictor
from dynens.fusion import resolve_method
from dynens.fusion.base import Fusion
from dynens.fusion.missing_handler import MissingOutputHandler
from dynens.fusion.module import Fitted
from dynens.pool.fitted_learner import Pool
from dynens.preprocessing.encoding import TableEncoder
from dynens.preprocessing.targets import LabelEncoding, TargetScaler
from dynens.utils.chunking import retry_on_out_of_memory
from dynens.validation.precomputed import PrecomputedPool

CPU = torch.device("cpu")


@dataclass
class FittedEnsemble:
    """Everything that prediction needs: the pool, the encoding of features and target, and the fusion.

    Attributes:
        columns: the column labels, of any type, if `X` was a frame. `schema` has them as strings.
        sample_shape: the shape of one training sample; (0,) if there was no `X`.
        schema: how new files, frames and records are parsed; None if `X` was not a dense table.
        fusion: the fitted method, on `device`. It is a placeholder while only the pool is fitted.
        threshold: the decision threshold, if one was tuned on out-of-fold predictions.
        conformal: computes prediction intervals or sets. None if dynens 0.1.0 saved the model.
        pool_outputs: the pool's out-of-fold outputs. None in a loaded model.
    """

    pool: Pool | PrecomputedPool
    encoder: TableEncoder
    target: LabelEncoding | TargetScaler
    columns: list[Any] | None
    sample_shape: tuple[int, ...]
    schema: Schema | None
    fusion: Fusion = field(default_factory=Fusion)
    threshold: float | None = None
    conformal: ConformalPredictor | None = None
    pool_outputs: Any = None
    device: torch.device = CPU

    @property
    def n_features(self) -> int:
        return int(np.prod(self.sample_shape))

    @retry_on_out_of_memory
    def to(self, device: torch.device) -> Self:
        if device != self.device:
            try:
                self._move_modules(device)
            except RuntimeError:  # a failed allocation must not leave the tensors on two devices
                self._move_modules(CPU)
                raise
        return self

    def _move_modules(self, device: torch.device) -> None:
        for module in filter(None, (self.fusion, self.conformal)):
            module.to(device)
        self.device = device

    def apply_config(self, config: EnsembleConfig) -> Self:
        """Apply the parameters that may change after the fit: the device, and those such as a budget."""
        self.to(config.torch_device)
        self.fusion = self.fusion.apply_params(resolve_method(config.method))
        return self

    def wrap_fusion(self, fusion: Fusion) -> MissingOutputHandler:
        """Wrap `fusion` so that it accepts missing outputs, with the target's prior as the last resort."""
        return MissingOutputHandler(fusion, torch.from_numpy(self.target.prior))

    def __getstate__(self) -> dict[str, Any]:
        """Pickle CPU tensors, so that the pickle loads on any machine."""
        if self.device.type == "cpu":
            return vars(self)
        modules = {
            name: value.copy_to(CPU) for name, value in vars(self).items() if isinstance(value, Fitted)
        }
        return vars(self) | modules | {"device": CPU}
