"""The manual's examples run as written. See pages.py for the conventions of a page."""

import re

import pytest

from dynens.ensemble.config import EnsembleConfig
from dynens.evaluation.result import Result
from tests.manual.pages import (
    CODE_BLOCK,
    PAGES,
    CommandRunner,
    assert_better_than_chance,
    read_project_file,
    run_page,
)

NUMBER = re.compile(r"-?\d+(?:,\d{3}\b)*(?:\.\d+)?")

# Expressions that must be true of a page's variables after its examples have run.
PAGE_ASSERTIONS = {
    "README.md": ["model.score(X_new, y_new) > 0.9"],
    "docs/blend.md": ["(labels == y_new).mean() > 0.85", "(frame.prediction == y_new).mean() > 0.85"],
    "docs/cascade-details.md": ["(seconds > 0).all()"],
    "docs/cascade.md": ["accuracy > small.score(X_new, y_new)", "1 < cost < 15"],
    "docs/classic.md": ["(labels == y[1400:]).mean() > 0.7"],
    "docs/decisions.md": [
        "0.85 < ((lower <= progress) & (progress <= upper)).mean() < 0.97",
        "'neg_cost' in result.table",
        "response['prediction'] == y[0]",
    ],
    "docs/files.md": ["table.X.price[0] == 1234.5", "table.X.weight.isna().sum() == 1"],
    "docs/forecast.md": ["abs(forecast.prediction / y[-7:] - 1).mean() < 0.25"],
    "docs/outputs.md": ["(labels == y[500:]).mean() > 0.9"],
    "docs/own-method.md": [
        "model.score(X, y) > 0.9",
        "set(weights.flat) == {0, 0.5, 1}",
        "model.get_params()['method__min_accuracy'] == 0.6",
        "model.save('saved') is None",
        "(dynens.load('saved', trusted=['quorum.Quorum']).predict_weights(X) == weights).all()",
    ],
    "docs/python.md": ["search.best_score_ > 0.9", "(indices != torch.arange(5)[:, None]).all()"],
    "docs/saving.md": ["(predictions.prediction == y).mean() > 0.9", "model.score(X, y) > 0.9"],
    "docs/sweeps.md": ["model.score(X, y) > 0.9"],
}


@pytest.fixture
def short_fits(monkeypatch):
    """Give every fit two folds, one epoch and, by default, a fast pool."""

    def make_short_config(**params):
        config = EnsembleConfig(**params)
        if config.learners in (None, "strong"):
            config.learners = "paper"
        if config.cv == "auto":
            config.cv = 2
        config.trainer = (config.trainer or {}) | {"max_epochs": 1}
        return config

    monkeypatch.setattr("dynens.estimators.base.EnsembleConfig", make_short_config)


def check_page_variables(page, variables):
    for value in variables.values():
        if isinstance(value, Result):
            assert_better_than_chance(value.scores[value.method])
    for expression in PAGE_ASSERTIONS.get(page, []):
        assert eval(expression, variables), expression


def remove_numbers(text):
    return re.sub(r"[\d.\s]", "", text)


@pytest.mark.parametrize("page", [page for page in PAGES if CODE_BLOCK.search(read_project_file(page))])
def test_examples_run_with_shortened_fits(page, working_directory, short_fits, capsys):
    variables, output_pairs = run_page(page, CommandRunner(capsys, shorten=True))

    check_page_variables(page, variables)
    for documented_output, output in output_pairs:
        assert output
        assert remove_numbers(documented_output.splitlines()[0]) in remove_numbers(output)


def split_output(text):
    """Return the words of `text`, with "#" for each number, and the numbers."""
    text = re.sub(r"[*─]", "", text)  # the marks on tied scores and the rules depend on the last digit
    numbers = [float(number.replace(",", "")) for number in NUMBER.findall(text)]
    return " ".join(NUMBER.sub("#", text).split()), numbers


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "```text" in read_project_file(page)])
def test_unshortened_examples_print_the_documented_numbers(page, working_directory, capsys):
    variables, output_pairs = run_page(page, CommandRunner(capsys, shorten=False))

    check_page_variables(page, variables)
    for documented_output, output in output_pairs:
        expected_words, expected_numbers = split_output(documented_output.removeprefix("...\n"))
        words, numbers = split_output(output)
        assert expected_words in words
        start = words[: words.index(expected_words)].count("#")
        # Another processor rounds differently, which changes the last digits of a trained model's scores.
        expected = pytest.approx(expected_numbers, rel=0.02, abs=0.011)
        assert numbers[start : start + len(expected_numbers)] == expected


@pytest.mark.parametrize("page", PAGES)
def test_install_and_benchmark_commands_in_the_prose_are_valid(page, capsys):
    for line in re.findall(r"`((?:pip install |python -m benchmarks )[^`]+)`", read_project_file(page)):
        CommandRunner(capsys, shorten=True).run_line(line)
