"""The formatted score table, which the terminal and the HTML report share."""

from dataclasses import dataclass
from statistics import mode

from dynens.evaluation.result import Result
from dynens.metrics.functions import LOSS_METRICS
from dynens.report.text import format_score, format_std

# The table of a pool with more than MAX_LEARNERS learners is truncated to the best N_TOP_LEARNERS.
MAX_LEARNERS = 12
N_TOP_LEARNERS = 6
ROLE_HEADINGS = {
    "learner": "learners",
    "baseline": "baselines",
    "method": "methods",
    "member": "auxiliary learners",
    "oracle": "oracle selection",
}


@dataclass
class ScoreCell:
    """One model's formatted score on one metric. `std` is empty if there is only one split."""

    mean: str
    std: str
    is_best: bool


@dataclass
class ScoreTable:
    """The formatted scores of the models, grouped by role.

    Attributes:
        sections: by heading and model name, one cell for each of `metrics`.
        n_omitted_learners: the number of learners that have no row.
    """

    metrics: list[str]
    sections: dict[str, dict[str, list[ScoreCell]]]
    n_omitted_learners: int


def build_score_table(result: Result, metrics: list[str], truncate: bool = True) -> ScoreTable:
    """Format the scores on `metrics`. With `truncate`, only the best learners of a large pool get a row."""
    n_learners = len(result.learners)
    learners = _select_top_learners(result) if truncate and n_learners > MAX_LEARNERS else result.learners
    n_omitted_learners = n_learners - len(learners)
    headings = dict(ROLE_HEADINGS)
    if n_omitted_learners:
        headings["learner"] = f"{len(learners)} of {n_learners:,} learners"

    columns = [_build_column(result, metric) for metric in metrics]
    sections = {}
    for role, heading in headings.items():
        if role == "learner":
            names = learners
        else:
            names = [name for name, model_role in result.roles.items() if model_role == role]
        if names:
            sections[heading] = {name: [column[name] for column in columns] for name in names}
    return ScoreTable(metrics, sections, n_omitted_learners)


def describe_protocol(result: Result) -> str:
    """Return a phrase that gives the protocol and how its scores are aggregated."""
    name = result.protocol.name
    n_splits = len(result.splits)
    n_test_samples = len(result.test_indices)
    if n_splits == 1:
        return f"{name}, {n_test_samples:,} test rows"
    if name == "loo":
        return f"loo, {n_test_samples:,} test rows pooled"
    return f"{name}, mean ± standard deviation over {n_splits:,} splits"


def get_baseline_names(result: Result) -> tuple[str, str]:
    """Return the learner and the static baseline that the most splits selected, as the verdict does."""
    learner = mode(split_result.best_learner for split_result in result.split_results)
    static_baseline = mode(split_result.best_baseline for split_result in result.split_results)
    return learner, static_baseline


def _select_top_learners(result: Result) -> list[str]:
    """Return the best learners by test score, and then the verdict's learner if it is not among them."""
    means = result.table.loc[result.learners, result.metric]
    ranked_learners = means.sort_values(ascending=result.metric in LOSS_METRICS, kind="stable").index
    selected_learner, _ = get_baseline_names(result)
    return list(dict.fromkeys([*ranked_learners[:N_TOP_LEARNERS], selected_learner]))


def _build_column(result: Result, metric: str) -> dict[str, ScoreCell]:
    """Return each model's cell. All models that tie after rounding are marked best, except the oracle."""
    means = result.table[metric].drop("oracle")
    best_mean = format_score(means.min() if metric in LOSS_METRICS else means.max(), metric)
    has_scores = means.notna().any()
    cells = {}
    for name, model_scores in result.scores.items():
        mean = format_score(model_scores[metric]["mean"], metric)
        std = format_std(model_scores[metric]["std"], metric)
        cells[name] = ScoreCell(mean, std, is_best=has_scores and mean == best_mean and name != "oracle")
    return cells
