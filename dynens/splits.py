"""Cross-validation splits and subsampling."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

Split = tuple[np.ndarray, np.ndarray]  # training indices, validation indices

# cv="auto" uses fewer folds from this many groups on: they are as accurate, in little over half the time.
LARGE_DATASET_MIN_GROUPS = 5000
LARGE_DATASET_N_SPLITS = 3
DEFAULT_N_SPLITS = 5
# Merging groups by their duplicates must leave the data at least this many times as large as any new group.
MIN_DATASET_TO_GROUP_RATIO = 10
# Dropping the duplicates of validation samples must leave at least this fraction of the training samples.
MIN_RETAINED_TRAIN_FRACTION = 0.25


@dataclass(frozen=True)
class Folds:
    """A splitter for one dataset, whose splits are grouped, stratified and, given timestamps, in time order.

    Attributes:
        groups: (n,) integer group IDs. A group is never in both sets of a split. Ungrouped samples have
            unique IDs.
        strata: (n,) class indices, or None in regression.
        timestamps: (n,) integers, higher for later samples, or None if the data is not a time series.
        seed: the seed for shuffling.
        duplicate_ids: (n,) integers that are equal for duplicate samples. The training set excludes
            duplicates of validation samples, except in a time series, where a sample may legitimately recur.

    >>> Folds(np.arange(6), timestamps=np.array([0, 0, 1, 1, 2, 2])).split(2)
    [(array([0, 1]), array([2, 3])), (array([0, 1, 2, 3]), array([4, 5]))]
    """

    groups: np.ndarray
    strata: np.ndarray | None = None
    timestamps: np.ndarray | None = None
    seed: int = 0
    duplicate_ids: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def effective_groups(self) -> np.ndarray:
        """(n,) the group IDs that splits use: `groups`, merged where they share a duplicate.

        A few duplicates can connect most groups into one. In that case `groups` is returned unchanged.
        """
        if self.duplicate_ids is None or self.timestamps is not None:
            return self.groups
        merged_groups = merge_groups(self.groups, self.duplicate_ids)
        max_original_size = max(
            int(np.unique_counts(ids).counts.max()) for ids in (self.groups, self.duplicate_ids)
        )
        max_allowed_size = max(max_original_size, len(self) / MIN_DATASET_TO_GROUP_RATIO)
        return merged_groups if np.bincount(merged_groups).max() <= max_allowed_size else self.groups

    @property
    def learner_groups(self) -> np.ndarray | None:
        """`effective_groups` for a learner's internal cross-validation, or None if all IDs are unique."""
        return self.effective_groups if len(pd.unique(self.effective_groups)) < len(self) else None

    @property
    def max_n_splits(self) -> int:
        """The largest `n_splits` that `split` accepts."""
        return (
            len(pd.unique(self.effective_groups))
            if self.timestamps is None
            else len(np.unique(self.timestamps)) - 1
        )

    def take(self, indices: np.ndarray) -> Self:
        """Return the splitter for the samples at `indices`. Repeated indices count as duplicates."""
        strata = None if self.strata is None else self.strata[indices]
        timestamps = None if self.timestamps is None else self.timestamps[indices]
        duplicate_ids = None if self.duplicate_ids is None else self.duplicate_ids[indices]
        if duplicate_ids is None and np.bincount(indices, minlength=1).max() > 1:
            duplicate_ids = indices
        return replace(
            self,
            groups=self.groups[indices],
            strata=strata,
            timestamps=timestamps,
            duplicate_ids=duplicate_ids,
        )

    def resolve_groups(self) -> Self:
        """Return a copy with `effective_groups` as `groups`, so that subsets have consistent group IDs."""
        return replace(self, groups=self.effective_groups, duplicate_ids=None)

    def as_time_series(self) -> Self:
        """Return a copy with the sample order as `timestamps`, unless it has timestamps already."""
        return replace(self, timestamps=np.arange(len(self))) if self.timestamps is None else self

    def merge_duplicate_ids(self, duplicate_ids: np.ndarray) -> Self:
        """Return a copy in which samples with equal `duplicate_ids` are duplicates too."""
        if self.duplicate_ids is not None:
            duplicate_ids = merge_groups(self.duplicate_ids, duplicate_ids)
        return replace(self, duplicate_ids=duplicate_ids)

    def drop_leaked_duplicates(
        self, train_indices: np.ndarray, validation_indices: np.ndarray
    ) -> Split | None:
        """Drop the training samples that duplicate a validation sample. Return None if too few remain."""
        if self.duplicate_ids is None or self.timestamps is not None:
            return train_indices, validation_indices
        is_leaked = np.isin(self.duplicate_ids[train_indices], self.duplicate_ids[validation_indices])
        retained_indices = train_indices[~is_leaked]
        if len(retained_indices) < MIN_RETAINED_TRAIN_FRACTION * len(train_indices):
            return None
        return retained_indices, validation_indices

    def split(self, n_splits: int) -> list[Split]:
        """Return k-fold splits or, for a time series, at most `n_splits` expanding-window splits."""
        from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit  # slow to import

        if not 2 <= n_splits <= self.max_n_splits:
            raise ValueError(
                f"{n_splits} folds were requested, "
                f"but {self._describe_size()} allow at most {self.max_n_splits}. "
                "Use fewer folds (at least 2), or provide more samples."
            )
        if self.timestamps is not None:
            timestamps = np.unique(self.timestamps)
            blocks = [timestamps[indices] for _, indices in TimeSeriesSplit(n_splits).split(timestamps)]
            return self._make_time_splits([(block[0], block[-1]) for block in blocks])

        group_indices, group_strata = self._encode_groups()
        splitter_class = StratifiedKFold if np.bincount(group_strata).max() >= n_splits else KFold
        splitter = splitter_class(n_splits, shuffle=True, random_state=self.seed)
        fold_by_group = np.empty(len(group_strata), dtype=int)
        # StratifiedKFold warns if a class has fewer members than `n_splits`.
        with warnings.catch_warnings(action="ignore"):
            for fold, (_, validation_groups) in enumerate(splitter.split(group_strata, group_strata)):
                fold_by_group[validation_groups] = fold
        return [self._make_split(fold_by_group[group_indices] == fold) for fold in range(n_splits)]

    def make_leave_one_out_splits(self) -> list[Split]:
        """Return one split for each effective group, with that group as the validation set."""
        return [
            self._make_split(self.effective_groups == group) for group in np.unique(self.effective_groups)
        ]

    def make_inner_splits(self, n_splits: int) -> list[Split]:
        """Return at most `n_splits` splits for internal validation, or [] if the data cannot be split."""
        try:
            return self.split(min(n_splits, self.max_n_splits))
        except ValueError:
            return []

    def make_holdout_split(self, fraction: float, require_all_classes: bool = False) -> Split:
        """Return one split that holds out `fraction` of the groups, or of a time series' timestamps.

        Args:
            require_all_classes: whether to put every class in both sets, however rare. A class with only one
                group stays in the training set.
        """
        if not 0 < fraction < 1:
            raise ValueError(f"The holdout fraction must be a float in (0, 1), got {fraction}.")
        if self.max_n_splits < (2 if self.timestamps is None else 1):
            raise ValueError(
                f"{self._describe_size()} cannot be split in two. Use fewer folds, or provide more samples."
            )
        if self.timestamps is not None:
            timestamps = np.unique(self.timestamps)
            start = timestamps[-_compute_holdout_size(fraction, len(timestamps))]
            return self._make_time_splits([(start, timestamps[-1])])[0]

        # Systematic sampling of the groups, sorted by class and shuffled within each class. Unlike
        # StratifiedShuffleSplit, it accepts a class with one sample, and fewer held-out samples than classes.
        group_indices, group_strata = self._encode_groups()
        random_keys = np.random.default_rng(self.seed).random(len(group_strata))
        order = np.lexsort((random_keys, group_strata))
        holdout_size = _compute_holdout_size(fraction, len(order))
        offsets = (np.arange(holdout_size) + 0.5) * len(order) / holdout_size
        # Annotated as Any, because mypy takes a minute to resolve NumPy's overloads here.
        holdout_groups: Any = order[offsets.astype(int)]
        if require_all_classes:
            is_splittable = np.bincount(group_strata) > 1
            holdout_groups = holdout_groups[is_splittable[group_strata[holdout_groups]]]
            missing_strata = np.setdiff1d(np.flatnonzero(is_splittable), group_strata[holdout_groups])
            extra_groups = order[np.searchsorted(group_strata[order], missing_strata)]
            holdout_groups = np.append(holdout_groups, extra_groups)
        return self._make_split(np.isin(group_indices, holdout_groups))

    def make_bootstrap_split(self) -> Split:
        """Return a stratified bootstrap sample of the groups, and the out-of-bag samples."""
        group_indices, group_strata = self._encode_groups()
        rng = np.random.default_rng(self.seed)
        draw_counts = np.zeros(len(group_strata), dtype=int)
        for stratum in np.unique(group_strata):
            stratum_groups = np.flatnonzero(group_strata == stratum)
            np.add.at(draw_counts, rng.choice(stratum_groups, len(stratum_groups)), 1)
        train_counts = draw_counts[group_indices]
        return self._make_split(train_counts == 0, train_counts)

    def compute_independent_groups(self) -> np.ndarray:
        """Return the (n,) IDs of the groups that significance tests resample as independent observations.

        These are the effective groups or, in an ungrouped time series, time blocks, because consecutive
        samples are correlated.
        """
        if self.timestamps is None or len(np.unique(self.groups)) < len(self):
            return self.effective_groups
        timestamps, timestamp_indices = np.unique(self.timestamps, return_inverse=True)
        block_length = max(1, round(len(timestamps) ** 0.5))
        block_indices = timestamp_indices // block_length
        if self.strata is None:
            return block_indices
        # Consecutive blocks that contain only the same class are merged into one observation.
        classes_by_block = pd.Series(self.strata).groupby(block_indices)
        is_single_class = classes_by_block.min() == classes_by_block.max()
        block_class = classes_by_block.min().where(is_single_class)
        starts_group = block_class != block_class.shift()
        return starts_group.cumsum().to_numpy()[block_indices] - 1

    def _make_split(self, validation_mask: np.ndarray, train_counts: np.ndarray | None = None) -> Split:
        """Convert an (n,) mask to a split. `train_counts` repeats the training samples, for the bootstrap."""
        if train_counts is None:
            train_counts = ~validation_mask
        split = np.repeat(np.arange(len(self)), train_counts), np.flatnonzero(validation_mask)
        # If all groups contain the same samples (stores with the same products), the duplicates have to stay.
        return self.drop_leaked_duplicates(*split) or split

    def _encode_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's group index, and each group's stratum (its rarest class's frequency rank)."""
        group_ids, group_indices = np.unique(self.effective_groups, return_inverse=True)
        group_strata = np.zeros(len(group_ids), dtype=int)
        if self.strata is not None:
            frequency_ranks = np.argsort(np.argsort(-np.bincount(self.strata), kind="stable"))
            np.maximum.at(group_strata, group_indices, frequency_ranks[self.strata])
        return group_indices, group_strata

    def _make_time_splits(self, intervals: list[tuple[int, int]]) -> list[Split]:
        """Return splits that validate on each closed interval, and train on other groups' earlier samples."""
        assert self.timestamps is not None
        splits = []
        for start, end in intervals:
            validation_mask = (self.timestamps >= start) & (self.timestamps <= end)
            train_mask = (self.timestamps < start) & ~np.isin(self.groups, self.groups[validation_mask])
            if train_mask.any():
                splits.append((np.flatnonzero(train_mask), np.flatnonzero(validation_mask)))
        if not splits:
            raise ValueError(
                "Every group has samples in the validation period, so no split respects both the groups and "
                "the time order. To forecast for known groups, pass no groups (data.group=false)."
            )
        return splits

    def _describe_size(self) -> str:
        if self.timestamps is not None:
            return f"{len(self)} samples at {self.max_n_splits + 1} timestamps"
        if self.max_n_splits < len(self):
            return f"{len(self)} samples in {self.max_n_splits} groups"
        return f"{len(self)} samples"


def _compute_holdout_size(fraction: float, total: int) -> int:
    """Return `fraction` of `total`, rounded and clipped so that neither set is empty."""
    return min(max(round(fraction * total), 1), total - 1)


def merge_groups(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Return (n,) group IDs from 0 that transitively merge the samples with equal IDs in either array.

    >>> merge_groups(np.array([5, 5, 6, 7]), np.array([0, 1, 1, 2]))
    array([0, 0, 0, 1])
    """
    n_samples = len(first_ids)
    sources = np.tile(np.arange(n_samples), 2)
    targets = np.append(_find_first_occurrences(first_ids), _find_first_occurrences(second_ids))
    return find_connected_components(sources, targets, n_samples)


def find_connected_components(sources: np.ndarray, targets: np.ndarray, n_nodes: int) -> np.ndarray:
    """Return each node's component index in the undirected graph with edges from `sources` to `targets`."""
    adjacency = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(n_nodes, n_nodes))
    _, component_indices = connected_components(adjacency, directed=False)
    return component_indices.astype(int)


def _find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each element, the index of the first element that equals it."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def is_prefit(cv: Any) -> bool:
    return isinstance(cv, str) and cv == "prefit"


def resolve_cv(cv: Any, folds: Folds) -> Any:
    """Convert "auto" to a number of folds, and return any other `cv` unchanged."""
    if not (isinstance(cv, str) and cv == "auto"):
        return cv
    is_large = folds.timestamps is None and folds.max_n_splits >= LARGE_DATASET_MIN_GROUPS
    return LARGE_DATASET_N_SPLITS if is_large else DEFAULT_N_SPLITS


def check_cv(cv: Any) -> None:
    if isinstance(cv, str):
        is_valid = cv in ("auto", "prefit")
    else:
        is_valid = isinstance(cv, Real) or hasattr(cv, "split") or hasattr(cv, "__iter__")
    if not is_valid:
        raise ValueError(
            f'cv={cv!r} is invalid. Pass a number of folds, a fraction, a splitter, "auto" or "prefit".'
        )


def make_cv_splits(cv: Any, folds: Folds, X: Any, y: np.ndarray) -> tuple[list[Split], Folds]:
    """Make the splits that `cv` specifies.

    Returns:
        The learners' splits, and `folds` for the fusion method's inner splits. If `cv` is a time-series
        splitter, the returned `folds` has timestamps.
    """
    cv = resolve_cv(cv, folds)
    if isinstance(cv, Integral):
        n_splits = int(cv)
        if folds.timestamps is not None and folds.max_n_splits < n_splits:
            # The first training window of an outer time-series split can have few timestamps.
            return folds.make_inner_splits(n_splits) or [folds.make_holdout_split(0.5)], folds
        return folds.split(n_splits), folds
    if isinstance(cv, Real):
        return [folds.make_holdout_split(float(cv))], folds

    if hasattr(cv, "split"):
        split_params = {"groups": folds.groups} if _should_pass_groups(cv, folds) else {}
        cv = cv.split(X, y, **split_params)
    indices = np.arange(len(folds))
    splits = [(indices[train], np.unique(indices[validation])) for train, validation in cv]
    if not splits or not all(len(train) and len(validation) for train, validation in splits):
        raise ValueError(
            "cv yielded no splits, or an empty training or validation set. Check that it matches the data."
        )
    is_time_series = len(splits) > 1 and all(train.max() < validation.min() for train, validation in splits)
    if is_time_series:
        folds = folds.as_time_series()
    return _validate_user_splits(splits, folds), folds


def _validate_user_splits(user_splits: list[Split], folds: Folds) -> list[Split]:
    """Return `user_splits` without leaked duplicates. Raise ValueError if they leak a group or the future."""
    deduplicated_splits = (folds.drop_leaked_duplicates(*split) for split in user_splits)
    splits = [split for split in deduplicated_splits if split is not None]
    if len(splits) < len(user_splits):
        # A split leaks most of its training samples. Replace all with as many duplicate-aware splits.
        _, validation_indices = user_splits[0]
        return folds.make_inner_splits(len(user_splits)) or [
            folds.make_holdout_split(len(validation_indices) / len(folds))
        ]
    for train_indices, validation_indices in splits:
        if np.isin(folds.groups[validation_indices], folds.groups[train_indices]).any():
            raise ValueError(
                "cv puts a sample or its group in both the training and the validation set, which leaks its "
                "label. Set cv to a number of folds, or to a group-aware splitter such as GroupKFold."
            )
        if (
            folds.timestamps is not None
            and folds.timestamps[train_indices].max() > folds.timestamps[validation_indices].min()
        ):
            raise ValueError(
                "cv has training samples that are later than its validation samples. "
                "Set cv to a number of folds."
            )
    return splits


def _should_pass_groups(splitter: Any, folds: Folds) -> bool:
    """Return whether there are groups and `splitter` uses them. scikit-learn warns about unused groups."""
    if len(np.unique(folds.groups)) == len(folds):
        return False
    get_routing = getattr(splitter, "get_metadata_routing", None)
    return get_routing is None or bool(get_routing().consumes("split", ["groups"]))


def draw_random_indices(n_samples: int, max_samples: int, seed: int | None = 0) -> np.ndarray:
    """Draw at most `max_samples` indices from `range(n_samples)`, without replacement and in random order."""
    return np.random.default_rng(seed).choice(n_samples, min(n_samples, max_samples), replace=False)


def subsample_stratified(
    y: np.ndarray, max_samples: int, seed: int | None, min_samples_per_class: int
) -> tuple[np.ndarray, np.ndarray]:
    """Subsample to `max_samples`, stratified by class if `y` has an integer dtype.

    A rare class keeps `min_samples_per_class` samples, or all if it has fewer.

    Returns:
        The sorted indices, and their weights: the inverse of their class's sampling rate.

    >>> y = np.repeat([0, 1], [9_998, 2])
    >>> indices, weights = subsample_stratified(y, 1000, seed=0, min_samples_per_class=50)
    >>> np.bincount(y[indices])
    array([998,   2])
    """
    n_samples = len(y)
    if n_samples <= max_samples:
        return np.arange(n_samples), np.ones(n_samples)
    labels = y if y.dtype.kind == "i" else np.zeros(n_samples, dtype=int)
    class_counts = np.bincount(labels)
    min_counts = np.minimum(class_counts, max(min_samples_per_class, 1))

    # Rare classes get their minimum, and the other classes divide the remainder proportionally.
    is_rare = class_counts * max_samples < min_counts * n_samples
    rare_rates = min_counts / class_counts.clip(min=1)
    common_rate = (max_samples - min_counts @ is_rare) / max(class_counts @ ~is_rare, 1)
    sampling_rates = np.where(is_rare, rare_rates, common_rate)
    # Rounding the cumulative sum keeps the total at `max_samples`.
    quotas = np.diff((class_counts * sampling_rates).cumsum().round(), prepend=0).clip(min=min_counts)

    order = draw_random_indices(n_samples, n_samples, seed)
    order = order[np.argsort(labels[order], kind="stable")]
    class_offsets = class_counts.cumsum() - class_counts
    rank_in_class = np.arange(n_samples) - np.repeat(class_offsets, class_counts)
    indices = np.sort(order[rank_in_class < quotas[labels[order]]])
    return indices, 1 / sampling_rates[labels[indices]]
