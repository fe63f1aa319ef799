"""Files of predictions in the layouts of common tools, in training and in `dynens predict`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from dynens import DynamicEnsembleClassifier, load
from dynens.cli import predict
from dynens.data import read_table
from dynens.runs.evaluate import evaluate_table

ROW_COUNT = 120
RNG = np.random.default_rng(0)
ORDER = RNG.permutation(ROW_COUNT)
POSITIONS = np.arange(ROW_COUNT)
SIGNAL = RNG.normal(size=ROW_COUNT)
TABLE = pd.DataFrame(
    {
        "x": SIGNAL,
        "age": RNG.integers(20, 30, ROW_COUNT),
        "churn": np.where(2 * SIGNAL + RNG.logistic(size=ROW_COUNT) > 0, "yes", "no"),
    }
)
IDS = pd.Series([f"c{index}é" for index in ORDER])
DATES = pd.Series(pd.date_range("2024-01-01", periods=ROW_COUNT))
SCORES = pd.DataFrame(
    {name: expit(2 * SIGNAL + RNG.normal(size=ROW_COUNT)).round(6) for name in ("rf", "svm")}
)
LABELS = SCORES.gt(0.5).replace({True: "yes", False: "no"})


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_outputs(build_columns, order=POSITIONS, suffix="csv", **csv_options):
    """Write the columns that `build_columns` returns for each learner's scores, and return the pattern."""
    for name, scores in SCORES.items():
        frame = pd.DataFrame(build_columns(scores)).iloc[order]
        if suffix == "jsonl":
            frame.to_json(f"oof_{name}.jsonl", orient="records", lines=True)
        elif suffix == "parquet":
            frame.to_parquet(f"oof_{name}.parquet")
        else:
            frame.to_csv(f"oof_{name}.csv", **{"index": False, **csv_options})
    return f"oof_*.{suffix}"


def read_joined(outputs, table=TABLE, index=False, **options):
    table.to_csv("train.csv", index=index)
    return read_table("train.csv", "churn", outputs=outputs, **options)


def assert_scores(table, expected=SCORES):
    """Assert that the outputs are each learner's probability of "yes", alone or after that of "no"."""
    outputs = table.outputs.drop(columns=["rf_no", "svm_no"], errors="ignore")
    assert [name.removesuffix("_yes") for name in outputs] == list(expected)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)


def to_labels(scores):
    return np.where(scores > 0.5, "yes", "no")


SHUFFLED_LAYOUTS = {
    "caret": lambda p: {
        "pred": to_labels(p),
        "obs": TABLE.churn,
        "no": 1 - p,
        "yes": p,
        "rowIndex": POSITIONS + 1,
        "mtry": 3,
        "Resample": "Fold1",
    },
    "tidymodels": lambda p: {
        "id": [f"Fold{index % 5:02}" for index in POSITIONS],
        ".pred_class": to_labels(p),
        ".pred_no": 1 - p,
        ".pred_yes": p,
        ".row": POSITIONS + 1,
        "churn": TABLE.churn,
        ".config": "Preprocessor1_Model1",
    },
    "one class": lambda p: {".row": POSITIONS + 1, ".pred_yes": p},
    "pandas index": lambda p: {"": POSITIONS, "y_true": TABLE.churn, "y_prob": p, "y_pred": to_labels(p)},
    "R row names": lambda p: {"": POSITIONS + 1, "oof": p},
    "index of IDs": lambda p: {"": IDS, "0": p},
    "encoded target": lambda p: {"ID": IDS, "truth": (TABLE.churn == "yes") * 1, "score": p},
    "target under another name": lambda p: {"id": IDS, "Cancelled": TABLE.churn, "blend": p},
    "predicted label under the target's name": lambda p: {
        "id": IDS,
        "churn": to_labels(p),
        "p_no": 1 - p,
        "p_yes": p,
    },
    "rounded feature": lambda p: {"id": IDS.str.upper(), "X": TABLE.x.round(2), "pred": p, "pred_std": 0.1},
    "extra columns": lambda p: {"id": IDS, "run_id": 7, "Prediction": p, "explanation": "a, b", "ms": 3.5},
}


@pytest.mark.parametrize("layout", SHUFFLED_LAYOUTS)
def test_shuffled_outputs_are_aligned(layout):
    table = read_joined(write_outputs(SHUFFLED_LAYOUTS[layout], ORDER), TABLE.assign(id=IDS))
    assert_scores(table)
    assert list(table.X) == ["x", "age"]


@pytest.mark.parametrize(
    "copies",
    [
        {"churn": TABLE.churn},
        {"obs": TABLE.churn.str.upper()},
        {"Cancelled": TABLE.churn},
        {"age": TABLE.age},
        {"x": TABLE.x},
        {"fold": POSITIONS % 5},
    ],
)
def test_position_is_used_only_if_no_copied_column_contradicts_it(copies):
    table = TABLE.assign(fold=POSITIONS % 5)
    assert_scores(read_joined(write_outputs(lambda p: {**copies, "pred": p}), table))
    with pytest.raises(ValueError, match=f"by position: its {next(iter(copies))!r} differs"):
        read_joined(write_outputs(lambda p: {**copies, "pred": p}, ORDER), table)


def test_reset_index_does_not_outweigh_the_target():
    pattern = write_outputs(lambda p: {"": ORDER.argsort(), "churn": TABLE.churn, "pred": p}, ORDER)
    with pytest.raises(ValueError, match="'churn' differs"):
        read_joined(pattern)


def test_id_join_is_checked_against_the_target():
    table = TABLE.assign(id=IDS)
    edited_target = TABLE.churn.mask(POSITIONS == 3, "maybe")
    joined = read_joined(write_outputs(lambda p: {"id": IDS, "obs": edited_target, "pred": p}), table)
    assert any("1 of 120 rows, first in data row 4" in note for note in joined.notes)
    with pytest.raises(ValueError, match="by 'id': its 'obs' differs"):
        read_joined(write_outputs(lambda p: {"id": IDS[ORDER].array, "obs": TABLE.churn, "pred": p}), table)


def test_shuffled_table_index_is_ambiguous_without_the_target():
    table = TABLE.set_axis(ORDER)
    with pytest.raises(ValueError, match="same row numbers in different orders"):
        read_joined(write_outputs(lambda p: {"": POSITIONS, "pred": p}), table, index=True)
    for index, order in [(POSITIONS, POSITIONS), (ORDER, ORDER.argsort())]:
        pattern = write_outputs(lambda p, index=index: {"": index, "obs": TABLE.churn, "pred": p}, order)
        assert_scores(read_joined(pattern, table, index=True))


def test_parquet_index_is_a_row_number():
    pattern = write_outputs(lambda p: {"pred": p}, ORDER, "parquet")
    assert_scores(read_joined(pattern))
    TABLE.iloc[ORDER[::-1]].to_parquet("train.parquet")
    assert_scores(read_table("train.parquet", "churn", outputs=pattern), SCORES.iloc[ORDER[::-1]])


def test_rows_without_a_row_number_have_missing_outputs():
    table = read_joined(write_outputs(lambda p: {"rowIndex": POSITIONS + 1, "pred": p}, POSITIONS[20:]))
    assert_scores(table, SCORES[20:].reindex(POSITIONS))
    with pytest.raises(ValueError, match="do not identify"):
        read_joined(write_outputs(lambda p: {"": POSITIONS, "pred": p}, POSITIONS[:100]))


def test_row_numbers_may_count_only_the_labeled_rows():
    table = pd.concat([TABLE[:2].assign(churn=None), TABLE])
    assert_scores(read_joined(write_outputs(SHUFFLED_LAYOUTS["caret"], ORDER), table))


def test_repeated_resamples_are_rejected():
    with pytest.raises(ValueError, match=r"duplicated in 'rowIndex'.*repeated resamples"):
        read_joined(write_outputs(SHUFFLED_LAYOUTS["caret"], np.tile(ORDER, 2)))


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%y", "%d-%b-%Y", "%Y-%m-%d 00:00:00"])
def test_date_key_matches_in_any_spelling_and_stays_a_feature(date_format):
    pattern = write_outputs(lambda p: {"Day": DATES.dt.strftime(date_format), "pred": p}, ORDER)
    table = read_joined(pattern, TABLE.assign(day=DATES))
    assert_scores(table)
    assert "day" in table.X


def test_file_name_is_an_id():
    names = [f"images/{first}{second}.png" for first in "abcdefghij" for second in "abcdefghijkl"]
    table = read_joined(
        write_outputs(lambda p: {"image": names, "pred": p}, ORDER), TABLE.assign(image=names)
    )
    assert_scores(table)
    assert table.schema.ids == ["image"]


def test_ids_that_differ_only_in_case_stay_distinct():
    ids = [f"{'aA'[index % 2]}{index // 2}" for index in POSITIONS]
    table = read_joined(write_outputs(lambda p: {"id": ids, "pred": p}, POSITIONS[1:]), TABLE.assign(id=ids))
    assert_scores(table, SCORES[1:].reindex(POSITIONS))


@pytest.mark.parametrize(
    "csv_options", [{"sep": ";", "decimal": ",", "encoding": "cp1252"}, {"sep": "\t", "encoding": "utf-16"}]
)
def test_format_of_output_files_is_independent_of_the_table(csv_options):
    pattern = write_outputs(lambda p: {"id": IDS, "x": TABLE.x, "pred": p}, ORDER, **csv_options)
    path = Path("oof_rf.csv")
    lines = path.read_text(csv_options["encoding"]).splitlines()
    lines = ["Forest, May 2024", "", *lines[:9], 2 * csv_options["sep"], *lines[9:]]
    path.write_text("\n".join(lines), csv_options["encoding"])
    assert_scores(read_joined(pattern, TABLE.assign(id=IDS)))


def test_header_of_a_narrow_file_is_found_or_not_needed():
    pattern = write_outputs(lambda p: {"": POSITIONS, "pred": p}, ORDER)
    Path("oof_rf.csv").write_text("Forest\n\n" + Path("oof_rf.csv").read_text())
    np.savetxt("oof_svm.csv", SCORES.svm)
    assert_scores(read_joined(pattern))


def test_json_lines_may_nest_class_probabilities():
    def build_columns(scores):
        nested_scores = [{"yes": p, "no": 1 - p} if scores.name == "rf" else [1 - p, p] for p in scores]
        return {"id": 2**60 + POSITIONS, "probs": nested_scores, "steps": [["a"]] * ROW_COUNT}

    assert_scores(
        read_joined(write_outputs(build_columns, ORDER, "jsonl"), TABLE.assign(id=2**60 + POSITIONS))
    )


def test_each_array_file_is_a_learner_unless_it_is_the_target():
    np.save("oof_rf.npy", SCORES.rf)
    np.save("oof_svm.npy", np.column_stack([1 - SCORES.svm, SCORES.svm]))
    assert_scores(read_joined("oof_*.npy"))
    np.save("oof_y.npy", TABLE.churn.to_numpy(str))
    with pytest.raises(ValueError, match=r"'oof_y.npy' equal the target"):
        read_joined("oof_*.npy")


def test_wide_and_long_files_hold_several_learners():
    wide = SCORES.assign(id=IDS, fold=POSITIONS % 5, Cancelled=TABLE.churn).iloc[ORDER]
    long = wide.melt(["id", "fold", "Cancelled"], var_name="Model")
    for frame in (wide, long):
        frame.to_csv("oof.csv", index=False)
        assert_scores(read_joined("oof.csv", TABLE.assign(id=IDS)))


def test_copy_of_the_target_is_not_a_learner():
    LABELS.assign(reference=TABLE.churn).to_csv("oof.csv", index=False)
    assert list(read_joined("oof.csv").outputs) == ["answer_rf", "answer_svm"]
    SCORES.assign(price=SIGNAL.round(5)).to_csv("oof.csv", index=False)
    assert_scores(read_joined("oof.csv", TABLE.assign(churn=SIGNAL)))
    np.savez("oof.npz", **SCORES, y=SIGNAL)
    with pytest.raises(ValueError, match="'y' equal the target"):
        read_joined("oof.npz", TABLE.assign(churn=SIGNAL))


def test_outputs_in_the_table_are_not_features():
    pattern = write_outputs(lambda p: {"id": IDS, **TABLE, "fold": 1, "prob": p, "pred": to_labels(p)})
    table = read_table("oof_svm.csv", "churn", outputs=pattern)
    assert_scores(table)
    assert list(table.X) == ["x", "age"]


def test_parquet_parts_are_read_in_order_with_their_partitions():
    frame = TABLE.assign(id=IDS, region=np.where(POSITIONS < 60, "east", "west"))
    for index in range(12):
        part = frame[10 * index : 10 * index + 10]
        directory = Path("table", f"region={part.region.iloc[0]}")
        directory.mkdir(parents=True, exist_ok=True)
        part = part.drop(columns="region").astype({"age": float if index else int})
        part.to_parquet(directory / f"part.{index}.parquet", index=False)
    Path("table/_SUCCESS").touch()
    Path("oof").mkdir()
    for name, scores in SCORES.items():
        pd.DataFrame({"id": IDS, "fold": POSITIONS % 3, "pred": scores}).to_parquet(
            f"oof/{name}", partition_cols=["fold"]
        )

    table = read_table("table", "churn", outputs="oof/*")

    assert table.X.to_dict("list") == frame[["x", "age", "region"]].to_dict("list")
    assert_scores(table)


def save_model(table):
    model = DynamicEnsembleClassifier("precomputed", "mean")
    evaluate_table(model, table, folder="run", also=[])


@pytest.fixture
def run_predict(capsys):
    def run_predict(arguments):
        capsys.readouterr()
        predict.main(["run", *arguments.split()])
        return pd.read_csv(io.StringIO(capsys.readouterr().out))

    return run_predict


def test_model_remembers_the_prediction_column_and_the_join_keys(run_predict):
    keys = {"customer_id": POSITIONS // 4, "month": POSITIONS % 4}
    pattern = write_outputs(lambda p: {**keys, "raw": p**2, "tuned": p}, ORDER)
    with pytest.raises(ValueError, match=r"'raw', 'tuned' could be the prediction. Set data.prediction"):
        read_joined(pattern, TABLE.assign(**keys))
    table = read_joined(pattern, TABLE.assign(**keys), prediction="tuned")
    assert "month" in table.X
    save_model(table)

    predictions = run_predict(f"train.csv --outputs {pattern}")
    np.testing.assert_allclose(predictions.p_yes, SCORES.mean(axis=1), atol=1e-6)
    np.testing.assert_array_equal(predictions[list(keys)], pd.DataFrame(keys))
    predictions = run_predict(f"train.csv --outputs {pattern} --prediction raw")
    np.testing.assert_allclose(predictions.p_yes, (SCORES**2).mean(axis=1), atol=1e-6)
    with pytest.raises(ValueError, match=r"no prediction column 'tuned'.*Set --prediction"):
        run_predict("train.csv --outputs " + write_outputs(lambda p: {**keys, "raw": p}))


def test_predict_accepts_other_layouts_and_checks_them(run_predict):
    table = TABLE.assign(id=IDS)
    save_model(read_joined(write_outputs(lambda p: {"id": IDS, "pred": p}), table[["id", "churn"]]))
    table.to_csv("new.csv", index=False)
    wide = SCORES.assign(id=IDS)
    wide.iloc[:, ::-1].to_csv("wide.csv", index=False)
    wide.melt("id", var_name="model").to_csv("long.csv", index=False)
    for name, scores in SCORES.items():
        np.save(f"{name.upper()}.npy", scores)
    pattern = write_outputs(lambda p: {"rowIndex": POSITIONS + 1, "obs": TABLE.churn, "pred": p}, ORDER)

    for outputs in ("wide.csv", "long.csv", "*.npy", pattern):
        for input_path in ("new.csv", ""):
            predictions = run_predict(f"{input_path} --outputs {outputs}")
            np.testing.assert_allclose(predictions.p_yes, SCORES.mean(axis=1), atol=1e-6)
    with pytest.raises(ValueError, match="'obs' differs"):
        run_predict("new.csv --outputs " + write_outputs(lambda p: {"obs": TABLE.churn, "pred": p}, ORDER))
    np.save("knn.npy", SCORES.rf)
    with pytest.raises(ValueError, match="'knn', but the model's learners are 'rf', 'svm'"):
        run_predict("new.csv --outputs *.npy")


@pytest.mark.parametrize("svm_column", ["p_no", "p_yes", "prediction"])
def test_model_remembers_the_class_of_each_learners_scores(svm_column, run_predict):
    scores = pd.DataFrame(
        {"rf": 1 - SCORES.rf, "svm": 1 - SCORES.svm if svm_column == "p_no" else SCORES.svm}
    )
    columns = {"rf": "p_no", "svm": svm_column}
    pattern = write_outputs(lambda p: {"id": IDS, columns[p.name]: scores[p.name]})
    save_model(read_joined(pattern, TABLE.assign(id=IDS)))
    expected = SCORES.mean(axis=1)

    np.testing.assert_allclose(
        load("run").predict_proba(TABLE[["x", "age"]], scores)[:, 1], expected, atol=1e-6
    )
    scores.to_csv("wide.csv", index=False)
    np.save("all.npy", scores)
    for outputs in (pattern, "wide.csv", "all.npy"):
        np.testing.assert_allclose(run_predict(f"train.csv --outputs {outputs}").p_yes, expected, atol=1e-6)
    for build_columns in (
        lambda p: {"pred": scores[p.name]},
        lambda p: {"p_yes": p},
        lambda p: {"no_prob": 1 - p},
    ):
        predictions = run_predict("train.csv --outputs " + write_outputs(build_columns))
        np.testing.assert_allclose(predictions.p_yes, expected, atol=1e-6)


def test_named_class_is_converted_to_the_class_that_training_inferred(run_predict):
    save_model(read_joined(write_outputs(lambda p: {"prediction": 1 - p})))
    for build_columns in (lambda p: {"p_no": 1 - p}, lambda p: {"p_yes": p}):
        predictions = run_predict("train.csv --outputs " + write_outputs(build_columns))
        np.testing.assert_allclose(predictions.p_yes, SCORES.mean(axis=1), atol=1e-6)


@pytest.mark.parametrize(("name", "class_index"), [("prob_1", 1), ("prob_-1", 0)])
def test_minus_sign_is_part_of_a_class_name(name, class_index):
    table = read_joined(write_outputs(lambda p: {name: p}), TABLE.assign(churn=np.sign(SIGNAL).astype(int)))
    assert table.schema.score_class_indices == {"rf": class_index, "svm": class_index}


@pytest.mark.parametrize(
    "extra_columns",
    [
        {"row_idx": POSITIONS},
        {"case": POSITIONS + 1},
        {"customer": IDS},
        {"y": (TABLE.churn == "yes") * 1},
        {"state": TABLE.churn.map({"yes": "left", "no": "stayed"})},
    ],
)
def test_values_under_any_name_contradict_a_positional_join(extra_columns):
    table = TABLE.assign(id=IDS)
    assert_scores(read_joined(write_outputs(lambda p: {**extra_columns, "pred": p}), table))
    with pytest.raises(ValueError, match=f"by position: its {next(iter(extra_columns))!r}"):
        read_joined(write_outputs(lambda p: {**extra_columns, "pred": p}, ORDER), table)


def test_rank_of_the_predictions_is_not_a_row_number():
    assert_scores(read_joined(write_outputs(lambda p: {"rank": p.rank(method="first"), "pred": p})))


@pytest.mark.parametrize("decimal_count", [0, 1])
def test_rounded_target_contradicts_a_positional_join(decimal_count):
    table = TABLE.assign(churn=10 * SIGNAL)
    copies = {"price": table.churn.round(decimal_count)}
    assert_scores(read_joined(write_outputs(lambda p: {**copies, "pred": p}), table))
    with pytest.raises(ValueError, match="'price' differs"):
        read_joined(write_outputs(lambda p: {**copies, "pred": p}, ORDER), table)


def test_index_of_parquet_parts_and_a_reversed_range_are_row_numbers():
    Path("oof_rf.parquet").mkdir()
    for number, indices in enumerate(np.array_split(ORDER, 12)):
        SCORES[["rf"]].iloc[indices].to_parquet(f"oof_rf.parquet/part-{number}.parquet")
    SCORES[["svm"]][::-1].to_parquet("oof_svm.parquet")
    assert_scores(read_joined("oof_*.parquet"))


@pytest.mark.parametrize("index", [ORDER, 2 * ORDER])
def test_target_decides_between_index_and_position(index):
    assert_scores(read_joined(write_outputs(lambda p: {"": index, "pred": p})))
    assert_scores(read_joined(write_outputs(lambda p: {"": np.sort(index), "pred": p}, ORDER)))
    with pytest.raises(ValueError, match="by the row numbers in 'column_0' or by position"):
        read_joined(write_outputs(lambda p: {"": index, "pred": p[::-1].array}))


@pytest.mark.parametrize("order", [POSITIONS, ORDER.argsort()])
def test_index_may_hold_ids_that_are_a_permutation_of_the_row_numbers(order):
    pattern = write_outputs(lambda p: {"": ORDER + 1, "pred": p}, order)
    assert_scores(read_joined(pattern, TABLE.assign(id=ORDER + 1)))


def test_shuffled_index_is_ambiguous_at_prediction_without_the_target(run_predict):
    pattern = write_outputs(lambda p: {"": POSITIONS, "pred": p}, ORDER)
    save_model(read_joined(pattern))
    TABLE.drop(columns="churn").to_csv("new.csv", index=False)
    with pytest.raises(ValueError, match="or by position"):
        run_predict(f"new.csv --outputs {pattern}")
    TABLE.drop(columns="churn").to_csv("new.csv")
    np.testing.assert_allclose(
        run_predict(f"new.csv --outputs {pattern}").p_yes, SCORES.mean(axis=1), atol=1e-6
    )


@pytest.mark.parametrize("missing_index", [3, ROW_COUNT - 1])
def test_empty_cell_of_a_single_column_is_a_missing_output(missing_index):
    pattern = write_outputs(lambda p: {"pred": p.mask(missing_index == POSITIONS)})
    expected = SCORES.drop(missing_index).reindex(POSITIONS)
    assert_scores(read_joined(pattern), expected)
    table = TABLE.assign(churn=TABLE.churn.mask(POSITIONS == 100))
    if missing_index < 100:
        assert_scores(read_joined(pattern, table), expected.drop(100))
    else:
        # The file may also have the labeled rows only, followed by a blank line.
        with pytest.raises(ValueError, match="1 empty rows"):
            read_joined(pattern, table)


def test_empty_rows_in_both_files_shift_no_output(run_predict):
    save_model(read_joined(write_outputs(lambda p: {"pred": p})))
    Path("new.csv").write_text("x,age\n1,20\n,\n1,20\n1,20\n")
    Path("oof_rf.csv").write_text("pred\n0.9\n0.5\n\n0.7\n")
    Path("oof_svm.csv").write_text("pred\n0.9\n0.5\n0.1\n0.7\n")
    np.testing.assert_allclose(
        run_predict("new.csv --outputs oof_*.csv").p_yes, [0.9, np.nan, 0.1, 0.7], atol=1e-6
    )


@pytest.mark.parametrize("name", ["rf", "mean", "cost", "weight", "loss", "error"])
@pytest.mark.parametrize("extra_columns", [{}, {"pred_std": 0.05, "fold": 1}])
def test_only_candidate_besides_a_statistic_is_the_prediction(name, extra_columns):
    pattern = write_outputs(lambda p: {"id": IDS, name: p, **extra_columns})
    assert_scores(read_joined(pattern, TABLE.assign(id=IDS)))
