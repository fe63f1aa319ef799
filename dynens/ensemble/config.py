"""An estimator's parameters, as the functions below the estimators read them."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from dynens.pool.encoded import Encoded
from dynens.pool.validation import list_user_learners
from dynens.utils.devices import choose_device
from dynens.utils.threads import use_single_thread


class EnsembleConfig(SimpleNamespace):
    """The `task`, and one attribute for each parameter that `DynamicEnsemble` declares and documents."""

    @property
    def is_precomputed(self) -> bool:
        """Whether the user passes the learners' outputs instead of learners."""
        return isinstance(self.learners, str) and self.learners == "precomputed"

    @property
    def has_raw_input_learners(self) -> bool:
        """Whether any learner receives the table without dynens' encoding."""
        return any(not isinstance(learner, Encoded) for learner in list_user_learners(self.learners))

    @property
    def feature_columns(self) -> list[Any] | None:
        """The `features` parameter as a list, or None for all columns."""
        columns = [self.features] if isinstance(self.features, str) else self.features
        return None if columns is None else np.asarray(columns, dtype=object).tolist()

    @property
    def torch_device(self) -> torch.device:
        accelerator = (self.trainer or {}).get("accelerator", "auto")
        return choose_device(accelerator if self.device == "auto" else self.device)

    def replace_params(self, **params: Any) -> Self:
        """Return a copy with new values for `params`."""
        return type(self)(**(vars(self) | params))

    def limit_threads(self) -> AbstractContextManager[None]:
        """Limit torch to one thread unless `n_jobs` is set, as its threads stall on a busy machine."""
        # torch initializes its thread count on first use, which must not happen under the limit.
        torch.get_num_threads()
        return use_single_thread() if self.n_jobs is None else nullcontext()
