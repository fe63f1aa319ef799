"""Tests of `TableEncoder`."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.preprocessing import StandardScaler

from dynens.data import read_table
from dynens.preprocessing.encoding import TableEncoder

RNG = np.random.default_rng(0)


def make_repeated_column(*values, dtype=None):
    """Return `values` and one missing value, repeated three times."""
    return pd.Series([*values, None] * 3, dtype=dtype)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_numeric_encoding_matches_standard_scaler(offset):
    X = RNG.normal(size=(50, 3)) * [1, 10, 1000] + offset
    np.testing.assert_allclose(TableEncoder().fit_transform(X), StandardScaler().fit_transform(X), atol=1e-5)


def test_missing_value_is_mean_imputed_with_an_indicator():
    X = pd.DataFrame({"a": pd.array([1, 3, None], dtype="Int64"), "b": [0.0, np.inf, 2.0]})
    assert TableEncoder().fit_transform(X).tolist() == [[-1, -1, 0, 0], [1, 0, 0, 1], [0, 1, 1, 0]]


def test_constant_training_column_encodes_any_value_as_zero():
    encoder = TableEncoder().fit(np.full((7, 1), 0.1))
    assert encoder.transform(np.array([[5.0]])).tolist() == [[0]]


def test_ids_and_unique_strings_are_dropped_and_categories_are_capped():
    X = pd.DataFrame(
        {
            "customer_id": np.arange(2000),
            "email": [f"user{index}@example.org" for index in range(2000)],
            "town": RNG.integers(200, size=2000).astype(str),
        }
    )
    assert TableEncoder().fit(X).get_source_columns() == ["town"] * 32


def test_category_matches_across_dtypes_and_unseen_category_is_all_zeros():
    encoder = TableEncoder().fit(pd.DataFrame({"a": pd.Categorical([1, 1, 2, 2])}))
    for values in ([2, 9], [2.0, np.nan], ["2", "x"]):
        assert encoder.transform(pd.DataFrame({"a": values})).tolist() == [[0, 1], [0, 0]]


def test_date_features_preserve_order_and_weekday():
    X = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=28)})
    days, _, weekdays, _ = TableEncoder().fit_transform(X).T
    assert (np.diff(days) > 0).all()
    assert (weekdays[:21] == weekdays[7:]).all()


def test_svd_of_wide_sparse_matrix_preserves_clusters():
    clusters = np.arange(200) % 2
    row_indices = np.arange(2000) // 10
    column_indices = RNG.integers(40, size=(200, 10)) + 50_000 * clusters[:, None]
    X = sparse.csr_array((np.ones(2000), (row_indices, column_indices.ravel())), shape=(200, 100_000))

    encoded = TableEncoder().fit_transform(X)

    assert encoded.shape == (200, 64)
    correlations = np.corrcoef(encoded[:, :2].T, clusters)[2, :2]
    assert abs(correlations).max() > 0.9


def test_selected_columns_must_exist():
    X = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]})
    assert TableEncoder(["b"]).fit(X).get_source_columns() == ["b"]
    assert TableEncoder([1]).fit(X).get_source_columns() == ["b"]
    with pytest.raises(ValueError, match=r"features names \['c'\]"):
        TableEncoder(["c"]).fit(X)


def test_numeric_column_rejects_non_numeric_strings():
    X = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]})
    with pytest.raises(ValueError, match="Column 'b' was numeric"):
        TableEncoder().fit(X).transform(X.assign(b=["1", "many"]))


@pytest.mark.parametrize("prefix", ["", "shop "])
def test_id_column_listed_in_keep_is_encoded(prefix, tmp_path):
    path = tmp_path / "table.csv"
    lines = "".join(f"{prefix}{index % 20},{index % 2}\n" for index in range(100))
    path.write_text(f"store_id,y\n{lines}")
    table = read_table(path, "y", keep="store_id")
    assert set(TableEncoder().fit(table.X).get_source_columns()) == {"store_id"}


def test_sparse_projection_skips_empty_columns_and_accepts_nan():
    X = sparse.csr_array(([1.0, np.nan, 3.0], ([0, 1, 2], [5, 9, 5])), shape=(3, 1_000_000))
    encoder = TableEncoder().fit(X)
    assert encoder.projection_.size == 1
    assert np.isfinite(encoder.transform(X)).all()


def test_single_row_encoding_equals_batch_encoding():
    X = pd.DataFrame(
        {
            "float32": make_repeated_column(0.1, 2, dtype="float32"),
            "nullable": make_repeated_column(1, 2**60, dtype="Int64"),
            "boolean": make_repeated_column(True, False, dtype="boolean"),
            "arrow": make_repeated_column(1.5, 2, dtype="double[pyarrow]"),
            "string": make_repeated_column("a", "nan", dtype="str"),
            "integer_categories": make_repeated_column(1, 2, dtype="category"),
            "float_categories": make_repeated_column(0.1, 2.0, dtype="float32").astype("category"),
            "mixed": make_repeated_column(1.0, "b", dtype=object),
            "lists": make_repeated_column([1], [1, 2]),
            "intervals": pd.cut(make_repeated_column(1, 2), 2),
            "date": pd.to_datetime(make_repeated_column("2020-01-01", "2021-06-07")),
        }
    )
    encoder = TableEncoder().fit(X)
    assert set(encoder.get_source_columns()) == set(X)
    for index, expected in enumerate(encoder.transform(X)[:3]):
        np.testing.assert_array_equal(encoder.transform(X[index : index + 1])[0], expected)


def test_float_matches_string_category_from_training():
    encoder = TableEncoder().fit(pd.DataFrame({"grade": ["1.0", "a"] * 2}))
    assert encoder.transform(pd.DataFrame({"grade": [1.0, 2.0]})).tolist() == [[1, 0], [0, 0]]


@pytest.mark.filterwarnings("error")
def test_value_near_float64_maximum_is_encoded_without_warning():
    assert TableEncoder().fit_transform(np.array([[0.0], [1.0], [1e300]])).argmax() == 2
