"""Built-in datasets. The function names and `rows` are part of the `data=` configs."""

import numpy as np
import pandas as pd
from sklearn import datasets

from dynens.data.table import Table
from dynens.validation.task import infer_task

_SAMPLES_PER_CLUSTER = 45


def paper(rows: int = 12_000, seed: int = 0, task: str | None = None) -> Table:
    """Generate the paper's dataset: a staircase band over a uniform background. Bayes accuracy is 80.5%."""
    rng = np.random.default_rng(seed)
    n_per_class = rows // 2
    x1 = rng.uniform(1, 12, n_per_class)
    band_samples = np.column_stack([x1, np.floor(x1) + rng.uniform(0, 6, n_per_class)])
    background_samples = rng.uniform([2, 1], [12, 11], (n_per_class, 2))
    permutation = rng.permutation(2 * n_per_class)
    X = pd.DataFrame(np.vstack([band_samples, background_samples])[permutation], columns=["x1", "x2"])
    y = pd.Series(permutation // n_per_class, name="class")
    return Table(X, y, task or "classification", "paper")


def regions(rows: int = 12_000, seed: int = 0, task: str | None = None) -> Table:
    """Generate three regions along x1, each easy for one of the paper's learners and hard for the other two.

    There are six classes. With two, a random prediction is correct half the time, and two weak learners
    outvote the competent one.
    """
    rng = np.random.default_rng(seed)
    n_classes = 6
    n_features = 12
    X = rng.uniform(-1, 1, (rows, n_features))
    region_indices = np.digitize(X[:, 0], [-1 / 3, 1 / 3])

    # Region 0, for k-NN: many small clusters, each of one class.
    cluster_indices = rng.integers(max(rows // _SAMPLES_PER_CLUSTER, 1), size=rows)
    clustered_features = 0.9 * (X[cluster_indices, 1:] + rng.normal(0, 0.25, (rows, n_features - 1)))
    X[region_indices == 0, 1:] = clustered_features[region_indices == 0]
    cluster_labels = cluster_indices % n_classes

    # Region 1, for the SVM: linear decision boundaries that are oblique to every axis.
    class_directions = np.linalg.qr(rng.normal(size=(n_features - 1, n_classes)))[0]
    linear_labels = (X[:, 1:] @ class_directions).argmax(axis=1)

    # Region 2, for the decision tree: narrow intervals of one feature.
    interval_labels = np.digitize(X[:, 1], np.linspace(-1, 1, 3 * n_classes + 1)) % n_classes

    frame = pd.DataFrame(X, columns=[f"x{index + 1}" for index in range(n_features)])
    y = pd.Series(np.choose(region_indices, [cluster_labels, linear_labels, interval_labels]), name="class")
    return Table(frame, y, task or "classification", "regions")


def bundled(name: str, task: str | None = None) -> Table:
    """Load a dataset that ships with scikit-learn: breast_cancer, digits or diabetes."""
    bunch = getattr(datasets, f"load_{name}")(as_frame=True)
    return Table(bunch.data, bunch.target, task or infer_task(bunch.target), name)
