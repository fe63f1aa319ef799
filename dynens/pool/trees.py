"""Vectorized inference for tree ensembles.

scikit-learn evaluates one tree at a time, which takes milliseconds even for a single sample.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from dynens.pool.dense_network import convert_logits_to_probabilities

# No bin index exceeds this threshold, so the splits that pad a smaller tree have no effect.
PADDING_BIN = 255
# Limits on n_trees * n_samples per chunk, so that the intermediate arrays fit in the CPU cache.
BOOSTING_CHUNK_ELEMENTS = 1 << 16
FOREST_CHUNK_ELEMENTS = 1 << 14
N_VERIFICATION_SAMPLES = 64


@dataclass
class BoostingArrays:
    """Gradient-boosted trees as arrays: T rounds of K trees, each padded to S splits.

    Inference is branch-free: every split is evaluated for every sample. A sample starts at leaf 0. A split
    moves it from the source leaf to the target leaf if its feature's bin exceeds the split's bin. Leaves are
    numbered from left to right, and splits in pre-order.

    Attributes:
        bin_edges: (d, n_bins - 1) each feature's sorted thresholds, padded with infinity.
        split_features, split_bins: (S, T, K) the feature index and the bin threshold of each split.
        source_leaves, target_leaves: (S, T, K) the leftmost leaves of each split's left and right subtrees.
        leaf_values: (T, K, S + 1).
        baseline: (K,) the initial raw prediction.
    """

    bin_edges: np.ndarray
    split_features: np.ndarray
    split_bins: np.ndarray
    source_leaves: np.ndarray
    target_leaves: np.ndarray
    leaf_values: np.ndarray
    baseline: np.ndarray

    @classmethod
    def from_estimator(cls, estimator: Any) -> Self:
        """Convert a fitted scikit-learn histogram boosting estimator, whose nodes are stored in pre-order."""
        trees = [
            predictor.nodes for round_predictors in estimator._predictors for predictor in round_predictors
        ]
        tree_sizes = np.array([len(tree) for tree in trees])
        tree_grid_shape = (estimator.n_iter_, estimator.n_trees_per_iteration_)

        # These arrays have one element per node, over all trees.
        nodes = np.concatenate(trees)
        is_leaf = nodes["is_leaf"].astype(bool)
        tree_indices = np.arange(len(trees)).repeat(tree_sizes)
        root_indices = (tree_sizes.cumsum() - tree_sizes)[tree_indices]
        n_preceding_leaves = is_leaf.cumsum() - is_leaf
        leftmost_leaves = n_preceding_leaves - n_preceding_leaves[root_indices]

        max_splits = leftmost_leaves.max()
        leaf_values = np.zeros((len(trees), max_splits + 1))
        leaf_values[tree_indices[is_leaf], leftmost_leaves[is_leaf]] = nodes["value"][is_leaf]

        # These arrays have one element per split, over all trees.
        split_nodes = np.flatnonzero(~is_leaf)
        split_features = nodes["feature_idx"][split_nodes]
        bin_edges, split_bins = _convert_thresholds_to_bins(
            split_features, nodes["num_threshold"][split_nodes], estimator.n_features_in_
        )
        right_children = root_indices[split_nodes] + nodes["right"][split_nodes]
        indices_within_tree = split_nodes - root_indices[split_nodes] - leftmost_leaves[split_nodes]

        def pad_splits(split_values: np.ndarray, padding: int, dtype: type = np.uint8) -> np.ndarray:
            padded: np.ndarray = np.full((max_splits, len(trees)), padding, dtype)
            padded[indices_within_tree, tree_indices[split_nodes]] = split_values
            return padded.reshape(max_splits, *tree_grid_shape)

        return cls(
            bin_edges=bin_edges,
            split_features=pad_splits(split_features, padding=0, dtype=np.int32),
            split_bins=pad_splits(split_bins, padding=PADDING_BIN),
            source_leaves=pad_splits(leftmost_leaves[split_nodes], padding=0),
            target_leaves=pad_splits(leftmost_leaves[right_children], padding=0),
            leaf_values=leaf_values.reshape(*tree_grid_shape, -1),
            baseline=estimator._baseline_prediction[0],
        )

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self._predict_raw(X)[0]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return convert_logits_to_probabilities(self._predict_raw(X))

    def _predict_raw(self, X: np.ndarray) -> np.ndarray:
        """Return the (K, n) sums of the baseline and the leaf values."""
        n_samples = len(X)
        n_rounds, trees_per_round, n_leaves = self.leaf_values.shape
        # (d, n)
        X_binned = np.array(
            [edges.searchsorted(column) for edges, column in zip(self.bin_edges, X.T)], np.uint8
        )
        # The flat index of each tree's first leaf value.
        leaf_offsets = n_leaves * np.arange(n_rounds * trees_per_round).reshape(n_rounds, trees_per_round, 1)

        raw_predictions = self.baseline[:, None].repeat(n_samples, axis=1)
        chunk_size = max(1, BOOSTING_CHUNK_ELEMENTS // (trees_per_round * n_samples))
        for start in range(0, n_rounds, chunk_size):
            rounds = slice(start, start + chunk_size)
            leaf_indices = self._find_leaves(X_binned, rounds)
            raw_predictions += self.leaf_values.take(leaf_offsets[rounds] + leaf_indices).sum(axis=0)
        return raw_predictions

    def _find_leaves(self, X_binned: np.ndarray, rounds: slice) -> np.ndarray:
        """Return the (n_rounds, K, n) leaf index of each sample in each tree of `rounds`."""
        n_samples = X_binned.shape[1]
        leaf_indices = np.zeros((*self.leaf_values[rounds].shape[:2], n_samples), np.uint8)
        for feature, threshold, source_leaf, target_leaf in zip(
            self.split_features[:, rounds],
            self.split_bins[:, rounds, :, None],
            self.source_leaves[:, rounds, :, None],
            self.target_leaves[:, rounds, :, None],
        ):
            goes_right = (X_binned.take(feature, axis=0) > threshold) & (leaf_indices == source_leaf)
            # A faster `np.where`, which is valid because target_leaf > source_leaf.
            np.maximum(leaf_indices, goes_right.view(np.uint8) * target_leaf, out=leaf_indices)
        return leaf_indices


@dataclass
class ForestArrays:
    """A forest as arrays. Its trees are too large to evaluate every split, so they are traversed by level.

    A node ID >= 0 is the index of an internal node. A negative ID is `~leaf_index`.

    Attributes:
        roots: (n_trees,) node IDs.
        split_features, thresholds: (n_internal_nodes,).
        children: (n_internal_nodes, 2) the IDs of the left and right child.
        leaf_values: (n_leaves, C), where C is 1 in regression.
    """

    roots: np.ndarray
    split_features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    leaf_values: np.ndarray

    @classmethod
    def from_estimator(cls, forest: Any) -> Self:
        """Convert a fitted scikit-learn forest."""
        trees = [estimator.tree_ for estimator in forest.estimators_]
        tree_sizes = np.array([tree.node_count for tree in trees])
        root_indices = tree_sizes.cumsum() - tree_sizes

        # These arrays have one element per node, over all trees.
        features = np.concatenate([tree.feature for tree in trees])
        thresholds = np.concatenate([tree.threshold for tree in trees])
        node_values = np.concatenate([tree.value for tree in trees])
        left_children = np.concatenate([tree.children_left for tree in trees])
        right_children = np.concatenate([tree.children_right for tree in trees])
        is_leaf = left_children < 0
        is_internal = ~is_leaf
        node_ids = np.where(is_internal, is_internal.cumsum() - 1, -is_leaf.cumsum()).astype(np.int32)
        child_indices = (
            np.column_stack([left_children, right_children]) + root_indices.repeat(tree_sizes)[:, None]
        )

        return cls(
            roots=node_ids[root_indices],
            split_features=features[is_internal].astype(np.int32),
            thresholds=thresholds[is_internal],
            children=node_ids[child_indices[is_internal]],
            leaf_values=node_values[is_leaf, 0],
        )

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.predict_proba(X)[:, 0]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        n_samples, n_features = X.shape
        n_trees = len(self.roots)
        # scikit-learn's trees compare float32 features.
        X_flat = X.astype(np.float32).ravel()
        sample_offsets = n_features * np.arange(n_samples)

        value_sums = np.zeros((n_samples, self.leaf_values.shape[1]))
        chunk_size = max(1, FOREST_CHUNK_ELEMENTS // n_samples)
        for start in range(0, n_trees, chunk_size):
            root_ids = self.roots[start : start + chunk_size]
            for leaf_indices in self._find_leaves(root_ids, X_flat, sample_offsets):
                value_sums += self.leaf_values.take(leaf_indices, axis=0)
        return value_sums / n_trees

    def _find_leaves(
        self, root_ids: np.ndarray, X_flat: np.ndarray, sample_offsets: np.ndarray
    ) -> np.ndarray:
        """Return (len(root_ids), n) leaf indices for the samples at `sample_offsets` in `X_flat`."""
        # One element per (tree, sample) pair. A pair is active until it reaches a leaf.
        node_ids = root_ids.repeat(len(sample_offsets))
        offsets = np.tile(sample_offsets, len(root_ids))
        active_indices = np.flatnonzero(node_ids >= 0)
        while len(active_indices) > 0:
            parent_ids = node_ids.take(active_indices).astype(np.intp)
            feature_values = X_flat.take(offsets.take(active_indices) + self.split_features.take(parent_ids))
            goes_right = feature_values > self.thresholds.take(parent_ids)
            child_ids = self.children.take(2 * parent_ids + goes_right)
            node_ids[active_indices] = child_ids
            active_indices = active_indices.compress(child_ids >= 0)
        return ~node_ids.reshape(len(root_ids), -1)


def convert_boosting_to_arrays(estimator: Any, X: np.ndarray) -> Any:
    """Convert a fitted boosting estimator to arrays, or return it unchanged if they do not reproduce it.

    The conversion reads private scikit-learn attributes, so it is verified on the first samples of `X`.
    """
    method_name = "predict_proba" if is_classifier(estimator) else "predict"
    X_check = X[:N_VERIFICATION_SAMPLES].astype(float)
    with suppress(AttributeError, LookupError, ValueError):
        arrays = BoostingArrays.from_estimator(estimator)
        if np.allclose(getattr(arrays, method_name)(X_check), getattr(estimator, method_name)(X_check)):
            return arrays
    return estimator


def _convert_thresholds_to_bins(
    split_features: np.ndarray, thresholds: np.ndarray, n_features: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's distinct thresholds, padded with infinity, and each split's index into them."""
    edges_by_feature = []
    split_bins = np.zeros_like(split_features)
    for feature in range(n_features):
        mask = split_features == feature
        edges, edge_indices = np.unique(thresholds[mask], return_inverse=True)
        edges_by_feature.append(edges)
        split_bins[mask] = edge_indices

    bin_edges = np.full((n_features, max(map(len, edges_by_feature))), np.inf)
    for feature, edges in enumerate(edges_by_feature):
        bin_edges[feature, : len(edges)] = edges
    return bin_edges, split_bins
