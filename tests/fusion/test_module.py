"""The base class of fitted modules."""

import torch

from dynens.fusion import Fitted
from dynens.fusion.baselines import ConstantCompetence


def test_field_with_a_default_registers_its_tensor_or_submodule():
    class ModuleWithDefaults(Fitted):
        values: torch.Tensor | None = None
        submodule: Fitted | None = None

    module = ModuleWithDefaults(torch.ones(2), ConstantCompetence(torch.ones(3))).double()

    assert module.values.dtype == torch.float64
    assert module.submodule.values.dtype == torch.float64
    assert ModuleWithDefaults().submodule is None
