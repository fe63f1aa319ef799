"""Joining one output file per learner to the data."""

import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from dynens import cli, load
from dynens.data import read_table

RNG = np.random.default_rng(0)
CLASSES = np.array(["bird", "cat", "dog"])
CLASS_INDICES = RNG.integers(3, size=200)
TABLE = pd.DataFrame(
    {"id": 1000 + np.arange(200), "size": RNG.normal(size=200), "species": CLASSES[CLASS_INDICES]}
)
LOGITS = (2 * np.eye(3)[CLASS_INDICES] + RNG.normal(size=(200, 3))).round(6)
SCORES = softmax(LOGITS, 1).round(6)
LABEL_OUTPUTS = pd.DataFrame(
    {"id": TABLE.id, "label": CLASSES[LOGITS.argmax(1)], "confidence": SCORES.max(1)}
)


def make_score_frame(names, scores=SCORES):
    return pd.DataFrame(scores, columns=names).assign(id=TABLE.id)


@pytest.fixture
def read_with_outputs(tmp_path, monkeypatch):
    """Return a function that writes a table and shuffled output files, and reads them with `read_table`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "oof").mkdir()

    def read_with_outputs(table=TABLE, **frames_by_learner):
        table.to_csv("train.csv", index=False)
        for name, frame in frames_by_learner.items():
            frame.sample(frac=1, random_state=0).to_csv(f"oof/{name}.csv", index=False)
        return read_table("train.csv", "species", outputs="oof/*.csv")

    return read_with_outputs


@pytest.mark.parametrize(
    "output_frame",
    [
        make_score_frame(CLASSES),
        make_score_frame(["p_bird", "p_cat", "p_dog"]).iloc[:, ::-1].assign(prediction="cat", fold=1),
        make_score_frame([0, 1, 2]).assign(species=TABLE.species),
        make_score_frame(["class0", "class1", "class2"]).astype({"id": float}).rename(columns={"id": "ID"}),
    ],
)
def test_rows_are_matched_by_id_and_columns_by_class(read_with_outputs, output_frame):
    table = read_with_outputs(net=output_frame)
    assert list(table.X) == ["size"]
    assert list(table.outputs) == ["net_bird", "net_cat", "net_dog"]
    np.testing.assert_allclose(table.outputs, SCORES)


def test_single_column_named_like_the_target_is_the_prediction(read_with_outputs):
    regression_table = TABLE.assign(species=LOGITS[:, 0])
    table = read_with_outputs(
        regression_table,
        a=regression_table[["id"]].assign(species=SCORES[:, 0]),
        b=regression_table.assign(oof=SCORES[:, 1]),
    )
    np.testing.assert_allclose(table.outputs[["a", "b"]], SCORES[:, :2])


def test_missing_ids_are_reported_and_produce_missing_outputs(read_with_outputs):
    table = read_with_outputs(gpt=LABEL_OUTPUTS.drop([3, 5]))
    assert table.outputs.answer_gpt.isna().to_numpy().nonzero()[0].tolist() == [3, 5]
    assert any("'gpt.csv' lacks the IDs '1003', '1005'" in note for note in table.notes)


@pytest.mark.parametrize(
    ("output_frame", "message"),
    [
        (pd.concat([LABEL_OUTPUTS, LABEL_OUTPUTS[7:8]]), "'gpt.csv', the IDs '1007' are duplicated"),
        (LABEL_OUTPUTS.assign(id=TABLE.id + 500), "none of the table's IDs"),
        (LABEL_OUTPUTS.rename(columns={"id": "customer_id"}), "same ID column name"),
        (LABEL_OUTPUTS.drop(columns="id")[:50], "shares no ID"),
        (TABLE, "equal the target 'species'"),
        (make_score_frame(["raw", "tuned", "final"]), "Set data.prediction"),
    ],
)
def test_unmatchable_output_file_is_rejected(read_with_outputs, output_frame, message):
    with pytest.raises(ValueError, match=message):
        read_with_outputs(gpt=output_frame)


@pytest.mark.parametrize("index_name", ["", "index"])
def test_rows_are_matched_by_row_number_and_the_class_of_scores_is_recorded(read_with_outputs, index_name):
    output_frame = pd.DataFrame({index_name: range(200), "proba_0": SCORES[:, 0]})
    table = read_with_outputs(TABLE.drop(columns="id").assign(species=np.sign(CLASS_INDICES)), a=output_frame)
    np.testing.assert_allclose(table.outputs.a, SCORES[:, 0])
    assert table.schema.score_class_indices == {"a": 0}


def test_duplicated_id_is_combined_with_another_shared_column(read_with_outputs):
    keys = {"id": np.arange(200) // 4, "week": np.arange(200) % 4}
    table = read_with_outputs(TABLE.assign(**keys), gpt=LABEL_OUTPUTS.assign(**keys))
    assert table.outputs.answer_gpt.tolist() == LABEL_OUTPUTS.label.tolist()


def test_train_and_predict_join_files_identically(read_with_outputs, monkeypatch, capsys):
    def run_command(command):
        monkeypatch.setattr(sys, "argv", ["dynens", *command.split()])
        cli.main()
        return "".join(capsys.readouterr())

    table = read_with_outputs(gpt=LABEL_OUTPUTS.drop(3), net=make_score_frame(CLASSES, LOGITS))
    output = run_command(
        "train pool=precomputed model=stacking data=file data.path=train.csv data.target=species "
        "data.outputs=oof/*.csv hydra.run.dir=run"
    )
    assert "'net' are read as logits" in output
    TABLE[::-1].drop(columns="species").to_csv("new.csv", index=False)
    assert "lacks the IDs '1003'" in run_command("predict run new.csv --outputs oof/*.csv -o out.csv")
    expected = load("run").predict_proba(table.X, table.outputs)
    np.testing.assert_allclose(pd.read_csv("out.csv").filter(like="p_")[::-1], expected, atol=1e-6)
