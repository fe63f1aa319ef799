"""Tests of `dynens predict`."""

import csv
import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from dynens import DynamicEnsembleClassifier, DynamicEnsembleRegressor
from dynens.cli import predict
from dynens.data import read_table
from dynens.estimators import ESTIMATORS
from dynens.pool.encoded import Encoded
from dynens.report.csv import write_csv
from dynens.runs.evaluate import evaluate_table

TARGET_BY_FILE = {
    "AirQualityUCI.csv": "C6H6(GT)",
    "Residential-Building-Data-Set.xlsx": "V-9",
    "SeoulBikeData.csv": "Rented Bike Count",
    "adult.data": 14,
    "ai4i2020.csv": "Machine failure",
    "bank-additional.csv": "y",
    "credit-g.arff": "class",
    "occupancy.txt": "Occupancy",
    "seeds_dataset.txt": 7,
}

LIST_IMPORTS_SCRIPT = """
import sys
from dynens.cli import main
try:
    main()
finally:
    print(*sys.modules, file=sys.stderr)
"""


def make_pool(task):
    if task == "regression":
        return {"tree": Encoded(DecisionTreeRegressor(max_depth=3)), "simple": Encoded(LinearRegression())}
    return {"tree": Encoded(DecisionTreeClassifier(max_depth=3)), "simple": Encoded(GaussianNB())}


def make_customers(n_samples=100):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"customer_id": [f"{number:04}" for number in rng.permutation(n_samples)]})
    frame["age"] = rng.normal(40, 9, n_samples).round(1)
    frame["plan"] = rng.choice(["basic", "pro"], n_samples)
    frame["left"] = np.where(frame.age + rng.normal(0, 5, n_samples) > 40, "yes", "no")
    return frame


def train_model(path, target, run_directory, learners=None, **reader_options):
    """Fit a model as `dynens train` does, and save it in `run_directory`. Return the table and the model."""
    table = read_table(path, target, **reader_options)
    model = ESTIMATORS[table.task](learners or make_pool(table.task), "ola", cv=0.4, random_state=0)
    model = evaluate_table(model, table).model
    model.save(run_directory / "model")
    return table, model


def assert_matches_model(predictions, model, X, outputs=None):
    """Compare the command's output with the estimator's prediction methods."""
    if hasattr(model, "classes_"):
        expected_labels = model.predict(X, outputs).astype(str).tolist()
        assert predictions["prediction"].astype(str).tolist() == expected_labels
        probability_columns = [f"p_{label}" for label in model.classes_]
        np.testing.assert_allclose(
            predictions[probability_columns], model.predict_proba(X, outputs), atol=1e-9
        )
    else:
        np.testing.assert_allclose(predictions["prediction"], model.predict(X, outputs), rtol=1e-9)
    weight_columns = [name for name in predictions if name.startswith("w_")]
    if weight_columns:
        assert weight_columns == [f"w_{name}" for name in model.learners_]
        np.testing.assert_allclose(predictions[weight_columns], model.predict_weights(X, outputs), atol=1e-9)


@pytest.fixture
def run_predict(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command in `tmp_path`, in small chunks, and parses its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dynens.cli.batch_predict.MAX_CHUNK_SAMPLES", 70)

    def run_command(*arguments):
        predict.main([str(argument) for argument in arguments])
        stdout = capsys.readouterr().out
        return pd.read_csv(io.StringIO(stdout), dtype={"customer_id": str}) if stdout else None

    return run_command


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run: its `directory`, its `data_path` and its `model`."""
    directory = tmp_path_factory.mktemp("run")
    data_path = directory / "train.csv"
    make_customers().to_csv(data_path, index=False)
    _, model = train_model(data_path, "left", directory)
    return SimpleNamespace(directory=directory, data_path=data_path, model=model)


def test_columns_are_matched_by_name_and_ids_and_row_order_are_preserved(run, run_predict):
    X_new = make_customers().assign(extra="x")[["extra", "plan", "customer_id", "age"]]
    X_new.loc[3, "plan"] = "never seen"
    X_new.to_csv("new.csv", index=False, sep=";", decimal=",")

    predictions = run_predict(run.directory, "new.csv", "--weights")

    assert list(predictions) == ["customer_id", "prediction", "p_no", "p_yes", "w_tree", "w_simple"]
    assert predictions["customer_id"].tolist() == X_new["customer_id"].tolist()
    assert_matches_model(predictions, run.model, X_new)


def test_output_file_equals_standard_output(run, run_predict, tmp_path):
    (tmp_path / "link.csv").symlink_to("out.csv")
    assert run_predict(run.directory / "model", "-o", "link.csv", run.data_path) is None
    actual = pd.read_csv("out.csv", dtype={"customer_id": str})
    pd.testing.assert_frame_equal(actual, run_predict(run.directory, run.data_path, "--device", "cpu"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link.csv", "out.csv"]


def test_empty_rows_keep_their_positions(run, run_predict, tmp_path):
    X_new = make_customers().drop(columns="left")
    X_new.loc[[0, 5, 72]] = None
    (tmp_path / "new.csv").write_text(X_new.to_csv(index=False) + ",,\n")

    predictions = run_predict(run.directory, "new.csv")

    assert predictions.isna().all(axis=1).tolist() == X_new["age"].isna().tolist()
    assert_matches_model(predictions.dropna(), run.model, X_new.dropna())


def test_each_learner_predicts_each_row_once(run, run_predict, monkeypatch):
    batch_sizes = []
    predict_proba = GaussianNB.predict_proba

    def record_batch_size(self, X):
        batch_sizes.append(len(X))
        return predict_proba(self, X)

    monkeypatch.setattr(GaussianNB, "predict_proba", record_batch_size)
    run_predict(run.directory, run.data_path, "--weights")
    assert batch_sizes == [70, 30]


@pytest.mark.parametrize("file_name", TARGET_BY_FILE)
def test_public_file_is_parsed_as_in_training(file_name, shared, run_predict, tmp_path):
    path = shared / "files" / file_name
    table, model = train_model(path, TARGET_BY_FILE[file_name], tmp_path)
    predictions = run_predict(tmp_path, path, "--weights")
    assert len(predictions) == len(table.X)
    assert list(predictions).index("prediction") == len(table.schema.ids)
    assert_matches_model(predictions, model, table.X)


def test_model_fitted_on_a_dataframe(run_predict):
    X = make_customers().drop(columns="left").rename(columns={"age": 7})
    X["joined"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(X[7].round(), "D")
    X["plan"] = X["plan"].astype("category")
    X["adult"] = X[7] > 40
    model = DynamicEnsembleRegressor(make_pool("regression"), "dews_u", cv=0.4).fit(X, X[7] ** 2)
    model.save("model")
    X.assign(note=range(len(X))).iloc[:, ::-1].to_csv("new.csv", index=False)

    predictions = run_predict("model", "new.csv", "--weights", "--id", "note", "--id", "plan")

    assert list(predictions)[:4] == ["note", "plan", "customer_id", "prediction"]
    assert predictions["customer_id"].tolist() == X["customer_id"].tolist()
    assert_matches_model(predictions, model, X)
    with pytest.raises(ValueError, match="no column 'unknown'"):
        run_predict("model", "new.csv", "--id", "unknown")


@pytest.mark.filterwarnings("error")
def test_model_fitted_on_an_array(run_predict):
    X = np.random.default_rng(0).normal(size=(100, 3))
    model = DynamicEnsembleClassifier([GaussianNB(), LogisticRegression()], "ola").fit(X, X[:, 0] > 0)
    model.save("model")
    np.savetxt("headerless.txt", X)
    pd.DataFrame(X).to_csv("numbered.csv", index=False)
    pd.DataFrame(X).to_parquet("numbered.parquet")
    pd.DataFrame(X, columns=list("abc")).to_csv("named.csv", index=False)
    for file_name in ("headerless.txt", "numbered.csv", "numbered.parquet", "named.csv"):
        assert_matches_model(run_predict("model", file_name, "--weights"), model, X)

    pd.DataFrame(X, columns=list("abc")).to_csv("indexed.csv", index_label="line")
    assert_matches_model(run_predict("model", "indexed.csv", "--id", "line"), model, X)
    with pytest.raises(ValueError, match="takes 3 columns in order, but the file has 4"):
        run_predict("model", "indexed.csv")


def test_precomputed_outputs_are_read_from_columns_or_from_a_file(run_predict, tmp_path):
    frame = make_customers()
    frame["score_a"] = (frame.age / 80).round(4)
    frame["score_b"] = np.linspace(0, 1, len(frame)).round(4)
    frame.to_csv("scored.csv", index=False)
    frame[["age", "plan"]].to_csv("features.csv", index=False)
    np.savez("scores.npz", score_b=frame.score_b, score_a=frame.score_a)
    table, model = train_model("scored.csv", "left", tmp_path, "precomputed", outputs="score_*")

    for arguments in (["scored.csv"], ["features.csv", "--outputs", "scores.npz"]):
        assert_matches_model(run_predict(".", *arguments), model, table.X, table.outputs)
    for n_samples in (50, 101):
        np.save("wrong_length.npy", np.full((n_samples, 2), 0.5))
        with pytest.raises(ValueError, match=f"has {n_samples} rows, but the table has 100"):
            run_predict(".", "features.csv", "--outputs", "wrong_length.npy")


def test_model_without_features_requires_only_outputs(run_predict):
    outputs = np.random.default_rng(0).dirichlet(np.ones(3), (100, 2)).astype(np.float32)
    model = DynamicEnsembleClassifier("precomputed", "confidence").fit(None, np.arange(100) % 3, outputs)
    model.save("model")
    np.save("outputs.npy", outputs)
    make_customers().to_csv("new.csv", index=False)

    predictions = run_predict("model", "--outputs", "outputs.npy", "--weights")
    assert_matches_model(predictions, model, None, outputs)
    predictions = run_predict("model", "new.csv", "--outputs=outputs.npy", "--id=customer_id")
    assert_matches_model(predictions, model, None, outputs)
    with pytest.raises(ValueError, match="--outputs FILE"):
        run_predict("model", "new.csv")
    with pytest.raises(ValueError, match="Cannot overwrite"):
        run_predict("model", "--outputs", "outputs.npy", "-o", "outputs.npy")


def test_untrusted_type_error_names_the_trust_option(run_predict):
    X = np.random.default_rng(0).normal(size=(60, 2))
    learner = make_pipeline(FunctionTransformer(np.fliplr), GaussianNB())
    model = DynamicEnsembleClassifier([learner], "mean").fit(X, X[:, 0] > 0)
    model.save("model")
    np.savetxt("new.txt", X)
    with pytest.raises(ValueError, match=r"--trust=numpy\.fliplr"):
        run_predict("model", "new.txt")
    assert_matches_model(run_predict("model", "new.txt", "--trust=numpy.fliplr"), model, X)


def test_error_in_a_later_chunk_leaves_no_partial_output(run, run_predict, tmp_path, capsys, monkeypatch):
    def write_first_chunk_only(frame, file, header):
        if not header:
            raise OSError("No space left on device")
        write_csv(frame, file)

    monkeypatch.setattr("dynens.report.csv.write_csv", write_first_chunk_only)
    (tmp_path / "out.csv").write_text("old")
    for output_arguments in (["-o", "out.csv"], ["-o", "new.csv"], []):
        with pytest.raises(OSError, match="No space"):
            run_predict(run.directory, run.data_path, *output_arguments)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "old"}
    assert capsys.readouterr().out == ""


def test_input_and_model_files_are_never_overwritten(run, run_predict, tmp_path):
    (tmp_path / "symlink.csv").symlink_to(run.data_path)
    (tmp_path / "hardlink.csv").hardlink_to(run.data_path)
    model_paths = (run.directory / "model").iterdir()
    for output_path in ("symlink.csv", "hardlink.csv", run.directory / "model/../train.csv", *model_paths):
        with pytest.raises(ValueError, match="Cannot overwrite"):
            run_predict(run.directory, run.data_path, "-o", output_path)


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("plan,years\npro,3\n", [], "lacks 'age'"),
        ("age,plan\n3,pro\nold,pro\n", [], "'old' in data row 2"),
        ("age,plan\n", [], "no data rows"),
        ("age,plan\n3,pro\n", ["--encoding", "runes"], "--encoding is 'runes'"),
        ("age,plan\n3,pro\n", ["--header", "maybe"], "--header is 'maybe'"),
        ("age,plan\n3,pro\n", ["--outputs", "new.csv"], "does not accept --outputs"),
        ("age,plan\n3,pro\n", ["--device", "tpu"], "'tpu' is invalid"),
        ("age,plan\n3,pro\n", ["-o", "no/out.csv"], "existing directory"),
        ("age,plan\n3,pro\n", ["-o", "out.parquet"], "written as CSV"),
    ],
)
def test_invalid_input_raises_a_specific_error(content, arguments, message, run, run_predict, tmp_path):
    (tmp_path / "new.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        run_predict(run.directory, "new.csv", *arguments)


def test_error_for_a_sparse_model_suggests_the_python_api(run_predict, tmp_path):
    X = sparse.random_array((60, 5), density=0.5, format="csr", rng=0)
    DynamicEnsembleClassifier([LogisticRegression()], "mean").fit(X, np.arange(60) % 2).save("model")
    (tmp_path / "new.csv").write_text("1,2,3,4,5\n")
    with pytest.raises(ValueError, match="Predict in Python"):
        run_predict("model", "new.csv")


def test_command_and_its_help_import_only_what_they_need(run):
    def list_imported_modules(*arguments):
        command = [sys.executable, "-c", LIST_IMPORTS_SCRIPT, "predict", *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0
        assert "prediction" in process.stdout
        return set(process.stderr.split())

    assert not list_imported_modules("--help") & {"numpy", "pandas", "torch"}
    assert not list_imported_modules(run.directory, run.data_path) & {"lightning", "hydra", "matplotlib"}


def test_csv_escapes_text_that_spreadsheets_would_evaluate():
    cells = ["=1+1", "-1.5", "-x", "@a", " +cmd", 'a,"b"\nc', "007", None]
    frame = pd.DataFrame({"=name": cells, "a,\r": -np.arange(8.0) - 1})
    file = io.BytesIO()

    write_csv(frame[:4], file)
    write_csv(frame[4:], file, header=False)

    header, *rows = csv.reader(io.StringIO(file.getvalue().decode(), newline=""))
    assert header == ["'=name", "a,\r"]
    assert [row[0] for row in rows] == ["'=1+1", "-1.5", "'-x", "'@a", "' +cmd", 'a,"b"\nc', "007", ""]
    assert [float(row[1]) for row in rows] == frame["a,\r"].tolist()
