"""The terminal output, the HTML report and its figures."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from rich.cells import cell_len
from rich.console import Console
from scipy import sparse
from scipy.special import softmax
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LinearRegression

from dynens import DynamicEnsembleClassifier, evaluate
from dynens.data.table import Table
from dynens.evaluation.protocols import Protocol
from dynens.evaluation.result import Result
from dynens.evaluation.significance import Comparison
from dynens.evaluation.split import SplitResult
from dynens.metrics.functions import Predictions
from dynens.metrics.scorer import Metric
from dynens.report import diagnostics
from dynens.report.figures import Axis, Plot, Series
from dynens.report.page import plot_training_curves, write_report
from dynens.report.terminal import print_line, print_result
from dynens.report.weight_plots import build_feature, compute_explained_variance, plot_weights
from dynens.validation.dataset import Dataset

MARKUP_STRINGS = [
    "<script>alert(1)</script>",
    '"><img src=x>',
    "[red]",
    ":smile:",
    "$x$",
    "顧客",
    "{{ 7*7 }}",
]
CHROMIUM = shutil.which("chromium")


def make_features(n_samples=600, n_features=5):
    values = np.random.default_rng(1).uniform(-1, 1, (n_samples, n_features))
    return pd.DataFrame(values, columns=[f"x{index}" for index in range(n_features)])


def make_weights(mask):
    """Return weights that favor the first of two learners where `mask` is true, and otherwise the second."""
    return np.where(np.asarray(mask)[:, None], [0.9, 0.1], [0.2, 0.8])


def make_result(
    X=None,
    weights=None,
    learners=("a", "b"),
    labels=(0, 1),
    y=None,
    scale=1.0,
    n_splits=1,
    auxiliary_weights=None,
):
    """Return a synthetic result in which each model beats the previous one. Empty `labels` is regression."""
    rng = np.random.default_rng(0)
    X = make_features() if X is None else X
    n_samples = len(X)
    n_classes = len(labels)
    if y is None:
        y = rng.permutation(n_samples) % n_classes if n_classes else scale * (5 + rng.normal(size=n_samples))
    if weights is None:
        weights = rng.dirichlet(np.ones(len(learners)), n_samples)

    names = [*learners, "mean", "gate"]
    predictions_by_model = {}
    for name, signal in zip(names, np.linspace(0.5, 3, len(names))):
        if n_classes:
            logits = rng.normal(size=(n_samples, n_classes))
            logits[np.arange(n_samples), y] += signal
            predictions_by_model[name] = Predictions(y, logits.argmax(axis=1), softmax(logits, axis=1))
        else:
            y_pred = y + scale * rng.normal(size=n_samples) / signal
            predictions_by_model[name] = Predictions(y, y_pred, n_features=X.shape[1])

    test_sets = np.array_split(np.arange(n_samples), n_splits)
    split_results = [
        SplitResult(
            learner_names=list(learners),
            predictions={name: predictions.take(test) for name, predictions in predictions_by_model.items()},
            weights=weights[test],
            auxiliary_weights={name: values[test] for name, values in (auxiliary_weights or {}).items()},
            best_learner=learners[0],
            best_baseline="mean",
            thresholds={},
            conformal_predictions=np.ones((len(test), n_classes), bool)
            if n_classes
            else y[test, None] + [-scale, scale],
        )
        for test in test_sets
    ]
    target = np.array(labels)[y] if n_classes else y
    task = "classification" if n_classes else "regression"
    result = Result(
        Table(X, pd.Series(target), task, "synthetic"),
        Dataset.from_arrays(X if X.shape[1] else None, target, task),
        Protocol("kfold" if n_splits > 1 else "holdout"),
        [(np.arange(n_samples), test) for test in test_sets],
        split_results,
        "gate",
        Metric("accuracy" if n_classes else "rmse"),
    )
    result.comparisons = [
        Comparison(learners[0], 0.2, 0.1, 0.3, learners[0]),
        Comparison("mean", 0.0, -0.1, 0.1, "mean"),
    ]
    return result


def capture_output(result, width=80, **console_options):
    console = Console(file=io.StringIO(), width=width, **console_options)
    print_result(result, console)
    return console.file.getvalue()


def find_row(name, output):
    return next(line for line in output.splitlines() if line.startswith(f"  {name} "))


class ParsedPage(HTMLParser):
    """The source of an HTML page, and its tag names, attribute names and text."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.tags = set()
        self.attributes = set()
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def render_report(result, directory):
    path = directory / "report.html"
    write_report(result, path)
    return ParsedPage(path.read_text(encoding="utf-8"))


# Terminal output


def test_terminal_prints_scores_by_role_then_notes_then_verdict():
    result = make_result()
    output = capture_output(result)

    predictions = result.get_pooled_predictions("gate")
    accuracy = sklearn_metrics.accuracy_score(predictions.y_true, predictions.y_pred)
    assert find_row("gate", output).split()[1] == f"*{accuracy:.4f}"
    # This includes the log loss, where lower is better.
    assert find_row("gate", output).count("*") == len(result.summary_metrics)
    assert "*" not in find_row("a", output) + find_row("oracle", output)
    assert find_row("oracle", output).split()[2:] == ["n/a"] * 3
    order = ["learners", "  b ", "baselines", "  mean", "methods", "  gate", "  oracle", "positive class"]
    assert sorted(order, key=output.index) == order
    assert output.splitlines()[-1] == result.verdict


@pytest.mark.parametrize("scale", [1e-9, 1, 1e4, 1e9])
def test_rmse_has_four_significant_digits_at_any_scale(scale):
    result = make_result(labels=(), scale=scale, n_splits=3)
    mean, separator, std = find_row("a", capture_output(result)).replace(",", "").split()[1:4]

    assert float(mean) == pytest.approx(result.scores["a"]["rmse"]["mean"], rel=1e-3, abs=0)
    assert float(std) == pytest.approx(result.scores["a"]["rmse"]["std"], rel=0.05, abs=0)
    assert separator == "±"


@pytest.mark.parametrize("width", [40, 80, 200])
def test_terminal_truncates_no_name_or_score_at_any_width(width):
    result = make_result(learners=("顧" * 40, "b"), labels=range(8), n_splits=3)
    output = capture_output(replace(result, scorer=Metric("average_precision")), width)
    table = output[: output.index("Scores:")]

    assert table.count("顧") == 40
    assert "…" not in output
    for metric in ["average_precision", *result.summary_metrics]:
        assert f"{result.table.loc['gate', metric]:.4f}" in find_row("gate", output)
    assert max(map(cell_len, table.splitlines())) <= max(width, 80)


def test_large_pool_is_truncated_to_top_learners_and_selected_baseline(tmp_path):
    result = make_result(learners=[f"m{index}" for index in range(100)])
    output = capture_output(result)

    top_learners = result.table.loc[result.learners, "accuracy"].nlargest(6).index
    assert set(re.findall(r"^  (m\d+)", output, re.MULTILINE)) == {*top_learners, "m0"}
    assert "7 of 100 learners" in output
    assert set(re.findall(r">(m\d+)<", render_report(result, tmp_path).source)) == set(result.learners)


def test_terminal_escapes_markup_and_control_characters():
    result = make_result(learners=[*MARKUP_STRINGS, "\x1b[2J\x9b\u202e"], labels=("[/b]", "\x1b]0;x\x07"))
    result.extra_notes.append("[bold]:smile:\x1b[2J")
    output = capture_output(result, force_terminal=True, color_system=None)

    assert all(name in output for name in MARKUP_STRINGS)
    assert r"[bold]:smile:\x1b[2J" in output
    assert not set("\x1b\x9b\x07\u202e") & set(output)


@pytest.mark.parametrize(
    ("is_terminal", "expected_lines"), [(True, ["no gain was", "shown"]), (False, ["no gain was shown"])]
)
def test_line_is_word_wrapped_only_in_a_terminal(is_terminal, expected_lines):
    console = Console(width=14, force_terminal=is_terminal)
    with console.capture() as capture:
        print_line("no gain was shown", console)
    assert [line.strip() for line in capture.get().splitlines()] == expected_lines


# HTML report


def test_report_escapes_user_text_and_loads_no_resources(tmp_path):
    X = make_features(n_features=2).set_axis(MARKUP_STRINGS[:2], axis=1)
    X[MARKUP_STRINGS[1]] = np.resize(MARKUP_STRINGS, len(X))
    result = make_result(X, learners=[*MARKUP_STRINGS, "\x00\u202e"], labels=sorted(MARKUP_STRINGS))
    result.split_results[0].curves[f"{MARKUP_STRINGS[0]}/train_loss"] = [(1, 0.5), (2, 0.4)]
    result.data.name = f"</title>{MARKUP_STRINGS[0]}"
    page = render_report(result, tmp_path)

    assert all(name in page.text for name in MARKUP_STRINGS)
    assert r"\x00\u202e" in page.text
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"url\(|@import|https?:", page.source)


@pytest.mark.parametrize(
    ("options", "expected_texts", "unexpected_text"),
    [
        ({}, ["ROC curves", "Confusion matrix", "Calibration", "NPV", "Precision-recall"], "Residuals"),
        ({"y": (np.arange(600) % 50 == 0).astype(int)}, ["Precision-recall", "ROC curves"], "Residuals"),
        ({"labels": range(26)}, ["Confusion matrix", "averaged over the classes"], "misclassifications"),
        ({"labels": (), "scale": 1e-9}, ["Residuals", "Calibration", ">adjusted R²<"], "ROC"),
    ],
)
def test_report_has_the_figures_for_its_task(tmp_path, options, expected_texts, unexpected_text):
    result = make_result(**options)
    page = render_report(result, tmp_path)

    assert result.verdict in page.text
    assert result.data.describe() in page.text
    assert all(text in page.source for text in expected_texts)
    assert unexpected_text not in page.text
    assert not re.search(r"\bnan\b", page.source)


@pytest.mark.parametrize(
    ("options", "header", "is_expected"),
    [
        ({"labels": range(2)}, "top 5", False),
        ({"labels": range(6)}, "top 5", True),
        # Adjusted R² is undefined with more features than test rows.
        ({"labels": (), "X": make_features(20, 30)}, "adjusted R²", False),
        ({"labels": (), "X": make_features(20, 3)}, "adjusted R²", True),
    ],
)
def test_score_table_drops_a_metric_that_is_undefined_for_every_model(tmp_path, options, header, is_expected):
    result = make_result(**options)
    source = render_report(result, tmp_path).source
    table = source[source.index('<table class="score-table">') : source.index("</table>")]
    headers = re.findall(r'<th scope="col">(.*?)</th>', table)

    assert (header in headers) == is_expected
    assert len(headers) == len(result.table.dropna(axis="columns", how="all").columns)
    assert table.count("<td") == len(headers) * len(result.table)


def measure_score_table(source, window_width, directory):
    """Render a report in Chromium, and return the pixel widths of its score table and of its container."""
    script = """<script>
        const table = document.querySelector(".score-table");
        document.title = JSON.stringify([innerWidth, table.offsetWidth, table.parentElement.clientWidth]);
    </script>"""
    # The report's Content-Security-Policy would block the script.
    path = directory / "measured.html"
    path.write_text(re.sub("<meta http-equiv.*", "", source) + script, encoding="utf-8")
    command = [
        CHROMIUM,
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={directory / 'profile'}",
        f"--window-size={window_width},800",
        "--dump-dom",
    ]
    # Chromium's sandbox does not start as root.
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    process = subprocess.run([*command, path.as_uri()], capture_output=True, check=True, timeout=120)
    title = re.search(rb"<title>(.*?)</title>", process.stdout)[1]
    viewport_width, table_width, container_width = json.loads(title)
    assert viewport_width == window_width
    return table_width, container_width


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")
def test_widest_score_table_fits_a_1200_pixel_window(tmp_path):
    # All classification metrics, a scikit-learn scorer and a cost, with standard deviations and a long name.
    result = make_result(
        learners=("HistGradientBoostingClassifier(max_depth=3)", "b"), labels=range(8), n_splits=3
    )
    result.scorer = Metric.from_spec("matthews_corrcoef", result.dataset.y, result.dataset.classes)
    for model_scores in result.scores.values():
        model_scores["cost"] = {"mean": 0.0001234, "std": 0.000012}
    assert len(result.table.columns) == 13

    table_width, container_width = measure_score_table(render_report(result, tmp_path).source, 1200, tmp_path)
    assert table_width <= container_width


@pytest.mark.parametrize(("n_samples", "n_classes"), [(100_000, 2), (2_000, 1_000)])
def test_report_size_is_bounded(tmp_path, n_samples, n_classes):
    result = make_result(make_features(n_samples), labels=range(n_classes))
    # Reuse a small result's scores, as scoring is slow and is not under test.
    result.scores = make_result(labels=range(6)).scores
    assert len(render_report(result, tmp_path).source) < 100_000


@pytest.mark.parametrize("method", ["mean", "knora_u"])
def test_report_renders_for_one_learner_and_few_rows(tmp_path, method):
    y = np.arange(16) % 2
    outputs = np.random.default_rng(0).uniform(size=(16, 1))
    model = DynamicEnsembleClassifier("precomputed", method=method, random_state=0)
    result = evaluate(model, make_features(16), y, outputs, folder=tmp_path)

    assert result.verdict in render_report(result, tmp_path).text


def test_importing_the_package_imports_no_heavy_dependency():
    code = "import sys, dynens.report; print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"matplotlib", "torchmetrics", "lightning", "hydra", "jinja2"} & set(process.stdout.split())


# Figures


@pytest.mark.parametrize("n_classes", [2, 4])
def test_areas_under_the_curves_match_scikit_learn(n_classes):
    predictions = make_result(labels=range(n_classes)).get_pooled_predictions("a")
    y_true = np.eye(n_classes)[predictions.y_true]
    y_score = predictions.probabilities
    if n_classes == 2:
        predictions = replace(predictions, positive_index=0)
        y_true = y_true[:, 0]
        y_score = y_score[:, 0]
    roc_curve = diagnostics.plot_roc_curves({"a": predictions}).series[0]
    precision_curve = diagnostics.plot_precision_recall_curves({"a": predictions}).series[0]

    auc = np.trapezoid(roc_curve.y, roc_curve.x)
    assert auc == pytest.approx(sklearn_metrics.roc_auc_score(y_true, y_score), abs=2e-3)
    average_precision = np.trapezoid(precision_curve.y, precision_curve.x)
    assert average_precision == pytest.approx(
        sklearn_metrics.average_precision_score(y_true, y_score), abs=2e-3
    )


def test_confusion_plots_are_indexed_by_true_then_predicted_class():
    predictions = Predictions(np.array([0, 0, 0, 1, 2]), np.array([2, 2, 0, 1, 1]), np.full((5, 3), 1 / 3))

    matrix = diagnostics.plot_confusion_matrix("gate", predictions, list("abc"))
    assert matrix.counts == [[1, 0, 2], [0, 1, 0], [0, 1, 0]]
    bars = diagnostics.plot_top_misclassifications("gate", predictions, list("abc")).bars
    assert [(bar.label, bar.value) for bar in bars] == [("a → c", 2), ("c → b", 1)]


def test_calibration_puts_equal_predictions_in_one_bin():
    y_score = np.repeat([0.1, 0.8], [150, 50])
    y = np.repeat([1, 0, 1, 0], [30, 120, 25, 25])
    predictions = Predictions(y, y, np.column_stack([1 - y_score, y_score]))
    curve = diagnostics.plot_calibration({"a": predictions}).series[0]

    np.testing.assert_allclose([curve.x, curve.y], [[0.1, 0.8], [0.2, 0.5]])


@pytest.mark.parametrize("values", [[0, 1], [0, 0], [7, 7], [-3e-9, 2e-9], [1e9, 1e9 + 3], [0.691, 0.693]])
def test_tick_labels_match_tick_values(values):
    axis = Axis.from_values("", values)

    assert 2 <= len(axis.ticks) <= 6
    assert axis.low < min(values) <= max(values) < axis.high
    parsed_labels = [float(text.replace(",", "")) for text in axis.ticks.values()]
    np.testing.assert_allclose(
        axis.normalize_values(parsed_labels), axis.normalize_values(list(axis.ticks)), atol=1e-4
    )


def test_svg_path_inverts_the_y_axis():
    plot = Plot("", "", Axis.from_unit_interval(""), Axis.from_unit_interval(""), [])
    assert plot.build_svg_path(Series([0, 1], [0.25, 1])) == "M0 750 1000 0"


def test_training_curve_shows_the_finite_losses_of_the_last_fit():
    curves = {"net/valid_loss": [(1, 9), (2, 8), (1, 3), (2, np.nan), (3, 1)], "lr": [(1, 1)]}
    [plot] = plot_training_curves(curves)

    assert plot.title == "net"
    assert list(plot.series[0].x) == [1, 3]
    assert list(plot.series[0].y) == [3, 1]


# Weight plots


def get_points(plot, learner):
    """Return the (2, n) coordinates of the points in the learner's color."""
    color = next(series.color for series in plot.series if series.label == learner)
    return np.hstack([[series.x, series.y] for series in plot.series if series.color == color])


def test_scatter_plot_colors_each_row_by_its_top_learner():
    X = make_features(n_features=2)
    plot, _, importances = plot_weights(make_result(X, make_weights(X.x1 < 0.3))).figures

    assert (plot.x_axis.label, plot.y_axis.label) == ("x0", "x1")
    assert sorted(get_points(plot, "a")[1]) == sorted(X.x1[X.x1 < 0.3])
    assert [bar.label for bar in importances.bars] == ["x1"]


def test_scatter_plot_selects_two_interacting_features():
    X = make_features(n_features=8)
    plot = plot_weights(make_result(X, make_weights(X.x2 * X.x6 > 0))).figures[0]
    assert {plot.x_axis.label, plot.y_axis.label} == {"x2", "x6"}


def test_scatter_plot_uses_centered_weights_if_one_learner_dominates():
    X = make_features()
    plot = plot_weights(make_result(X, np.where(X[["x3"]] < 0, [0.9, 0.1], [0.6, 0.4]))).figures[0]

    assert "a has the largest weight on 100%" in plot.caption
    assert plot.x_axis.label == "x3"
    assert get_points(plot, "b")[0].min() >= 0


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: np.exp(9 * x),
        lambda x: (x > 0).astype("boolean").mask(x > 0.9),
        lambda x: (3 * x + 3).astype(int).astype("Int64").mask(x > 0.9),
        lambda x: (99 * x).round().astype("Int64").mask(x > 0.9),
        lambda x: x.astype("float64[pyarrow]").mask(x > 0.9),
        lambda x: x.astype("Sparse[float]"),
        lambda x: x.mask(x > 0.9, np.inf),
        lambda x: pd.cut(x, 14).astype(str).astype("category"),
        lambda x: pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(900 * x.mask(x > 0.9), unit="D"),
        lambda x: x.map(lambda value: [value > 0]),
    ],
)
def test_feature_importance_supports_every_dtype(tmp_path, transform):
    X = make_features().assign(constant=1, text=[f"row {index}" for index in range(600)], empty=np.nan)
    result = make_result(X.assign(x4=transform(X.x4)), make_weights(X.x4 > 0))
    plot, _, importances = plot_weights(result).figures

    assert importances.bars[0].label == "x4"
    assert importances.bars[0].value > 0.6
    assert plot.x_axis.label.startswith("x4")
    assert not re.search(r"\bnan\b", render_report(result, tmp_path).source)


def test_sparse_input_is_plotted_by_component():
    X = make_features()
    result = make_result(X[[]], make_weights(X.x2 > 0))
    result.dataset.X = sparse.csr_array(X)
    assert plot_weights(result).figures[0].x_axis.label == "component 2"


def test_explained_variance_equals_adjusted_r2_of_a_regression_on_the_bins():
    X = make_features()
    weights = softmax(X[["x0", "x1", "x2"]].to_numpy(), axis=1)
    one_hot_bins = pd.get_dummies(pd.qcut(X.x0, 8))
    predicted_weights = LinearRegression().fit(one_hot_bins, weights).predict(one_hot_bins)
    r2 = sklearn_metrics.r2_score(weights, predicted_weights, multioutput="variance_weighted")

    explained_variance = compute_explained_variance(weights, build_feature("x0", X.x0))
    assert explained_variance == pytest.approx(1 - (1 - r2) * 599 / 592)


def test_weights_that_vary_only_between_splits_get_no_scatter_plot():
    plots = plot_weights(make_result(weights=make_weights(np.arange(600) < 300), n_splits=2))
    assert "the same on every row" in plots.note
    assert [figure.title for figure in plots.figures] == ["Mean weight"]


def test_table_without_features_gets_no_scatter_plot():
    assert "no feature columns" in plot_weights(make_result(make_features()[[]])).note


def test_mean_weights_include_auxiliary_learners():
    is_even = np.arange(600) % 2 == 0
    auxiliary_weights = {"neighborhood": np.where(is_even, 0.5, 0.0)}
    result = make_result(weights=make_weights(is_even), auxiliary_weights=auxiliary_weights)
    mean_weights = {bar.label: bar.value for bar in plot_weights(result).figures[1].bars}

    assert mean_weights == pytest.approx({"a": 0.325, "b": 0.425, "neighborhood": 0.25})
