"""Evaluation protocols, which split a dataset into training and test rows."""

from dataclasses import dataclass, replace

from dynens.splits import Folds, Split
from dynens.utils.checks import check_choice, check_positive_int

# The default number of repeats, by protocol name.
DEFAULT_REPEATS = {"holdout": 1, "kfold": 1, "repeated_kfold": 3, "loo": 1, "bootstrap": 10, "time": 1}
MAX_LEAVE_ONE_OUT_SPLITS = 5_000


@dataclass(frozen=True)
class Protocol:
    """The train/test splitting strategy of `evaluate`, as in `eval=Protocol("kfold", folds=10)`.

    Args:
        name: "holdout" tests on a fraction of the rows. "kfold" is k-fold cross-validation, and
            "repeated_kfold" repeats it. "loo" leaves out one row or group at a time. "bootstrap" tests on
            the out-of-bag rows of a bootstrap sample. "time" tests on each time block after fitting on the
            rows before it.
        test: the test fraction of "holdout".
        folds: the number of folds of "kfold", "repeated_kfold" and "time".
        repeats: the number of repetitions, each with a different seed. None means 3 for "repeated_kfold",
            10 for "bootstrap" and 1 for the others.
    """

    name: str = "holdout"
    test: float = 0.2
    folds: int = 5
    repeats: int | None = None

    def generate_splits(self, folds: Folds) -> list[Split]:
        """Return the training indices and the test indices of each split.

        Args:
            folds: the splitter, which holds the labels, groups and timestamps of the rows, and the seed.
        """
        check_choice("eval", self.name, tuple(DEFAULT_REPEATS))
        n_repeats = DEFAULT_REPEATS[self.name] if self.repeats is None else self.repeats
        check_positive_int("eval.repeats", n_repeats)
        if folds.timestamps is not None and (n_repeats > 1 or self.name in ("loo", "bootstrap")):
            raise ValueError(
                f"eval={self.name} with repeats={n_repeats} shuffles the rows, but they are ordered in time. "
                'Use eval="time" or eval="holdout" with repeats=1, or unset time (data.time).'
            )
        splits = []
        for repeat in range(n_repeats):
            splits += self._split_once(replace(folds, seed=folds.seed + repeat))
        splits = [(train, test) for train, test in splits if len(test)]
        if not splits:
            raise ValueError(f"{len(folds)} rows are too few for eval={self.name}: every test set is empty.")
        return splits

    def _split_once(self, folds: Folds) -> list[Split]:
        match self.name:
            case "holdout":
                return [folds.make_holdout_split(self.test)]
            case "bootstrap":
                return [folds.make_bootstrap_split()]
            case "loo":
                if folds.max_n_splits > MAX_LEAVE_ONE_OUT_SPLITS:
                    raise ValueError(
                        f"eval=loo requires {folds.max_n_splits:,} splits, "
                        f'and the limit is {MAX_LEAVE_ONE_OUT_SPLITS:,}. Use eval="kfold".'
                    )
                return folds.make_leave_one_out_splits()
            case _:
                check_positive_int("eval.folds", self.folds)
                return folds.split(self.folds)
