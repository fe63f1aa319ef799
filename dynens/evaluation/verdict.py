"""The sentences of the verdict: which model to use, the comparisons that support it, and the caveats."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import floor, isfinite, isnan, log10, nan

import pandas as pd

from dynens.evaluation.significance import Comparison
from dynens.metrics.functions import format_metric_name

# The roles of the models that the method is compared with, in the order of the comparisons.
COMPARED_ROLES = ("learner", "baseline")
# A difference below this fraction of a score is invisible in the score table, and counts as a tie.
TIE_TOLERANCE = 1e-4
# The fraction of test rows with a near-duplicate in the training set at which the verdict warns.
NEAR_DUPLICATE_WARNING_THRESHOLD = 0.2

# The metrics whose differences are given in percentage points.
PERCENTAGE_METRICS = {
    "accuracy",
    "balanced_accuracy",
    "top_5",
    "precision",
    "recall",
    "specificity",
    "f1",
    "npv",
}
MIN_SIGNIFICANT_DIGITS = 3
MAX_SIGNIFICANT_DIGITS = 6
# Magnitudes outside this range are written in scientific notation.
MIN_FIXED_POINT_MAGNITUDE = 1e-7
MAX_FIXED_POINT_MAGNITUDE = 1e7


@dataclass
class Leaderboard:
    """The test scores of the models that compete with the method.

    Attributes:
        signed_scores: by model name, signed so that higher is better.
        roles: the role of each model.
        method: the name of the method under test.
    """

    signed_scores: pd.Series
    roles: dict[str, str]
    method: str

    @cached_property
    def best_by_role(self) -> dict[str, str]:
        """The name of the best model of each role, excluding the method."""
        other_scores = self.signed_scores.drop(self.method, errors="ignore")
        return other_scores.groupby(self.roles).idxmax().to_dict()

    def is_outperformed(self, name: str, role: str) -> bool:
        """Return whether the best model of `role` scored better than the model `name`, beyond a tie."""
        best_score = self.signed_scores.get(self.best_by_role.get(role), nan)
        score = self.signed_scores.get(name, nan)
        return best_score - score > TIE_TOLERANCE * abs(score)


def format_advice(method: str, comparisons: list[Comparison], better_models: Mapping[str, str]) -> str:
    """Return the sentence that recommends a model.

    It says that fusion helped only if every gain is significant and `better_models` is empty.

    Args:
        comparisons: with the best learner, and then with the best static baseline, if there is one.
        better_models: the names of the best "learner" and of the best "baseline" on the test rows, each only
            if it scored better than the method.
    """
    learner = comparisons[0]
    baseline = comparisons[-1]
    significant_losses = [comparison for comparison in comparisons if comparison.outcome == "worse"]
    if significant_losses:
        largest_loss = min(significant_losses, key=lambda comparison: comparison.gain)
        return f"Use {largest_loss.name}: no gain was shown, and {method} did worse."
    if learner.outcome == "unclear":
        alternative = ", or test on more rows" if learner.gain > 0 else ""
        return f"Use {learner.name} alone{alternative}: no gain was shown."
    if "learner" in better_models:
        better_learner = better_models["learner"]
        return f"Test on more rows: no gain was shown, as {better_learner} scored better than {method}."
    if baseline.outcome == "unclear" or better_models:
        simpler_model = better_models.get("baseline", baseline.name)
        return f"Use {method} or the simpler {simpler_model}: blending helps; beyond it no gain was shown."
    return f"Use {method}: fusion helped."


def describe_comparisons(method: str, metric: str, comparisons: list[Comparison]) -> str:
    """Return one sentence for each comparison."""
    sentences = []
    for index, comparison in enumerate(comparisons):
        subject = f"On {format_metric_name(metric)}, {method}" if index == 0 else "It"
        sentences.append(f"{subject} {_describe_comparison(comparison, metric)}.")
    return " ".join(sentences)


def _describe_comparison(comparison: Comparison, metric: str) -> str:
    baseline = comparison.rival
    if isnan(comparison.gain):
        return f"cannot be compared with {baseline}, as the metric is undefined on these test rows"
    if comparison.gain == 0:
        return f"ties with {baseline}"
    if isnan(comparison.low):
        return f"cannot be compared with {baseline}, as there is too little test data"

    # The verb gives the direction, so a number is negative only if the interval contains zero.
    is_ahead = comparison.gain > 0
    if is_ahead:
        difference = format_difference(comparison.gain, comparison.low, comparison.high, metric)
    else:
        difference = format_difference(-comparison.gain, -comparison.high, -comparison.low, metric)
    if comparison.outcome == "unclear":
        verb = "is ahead of" if is_ahead else "is behind"
        return f"{verb} {baseline}, by {difference}, which is not significant"
    verb = "beats" if is_ahead else "is worse than"
    return f"{verb} {baseline}, by {difference}"


def describe_caveats(
    comparisons: list[Comparison], leaderboard: Leaderboard, baselines_vary_by_split: bool
) -> list[str]:
    """Return sentences that explain where the score table seems to contradict the comparisons."""
    caveats = []
    baseline_names = [comparison.name for comparison in comparisons]

    # A static baseline must also beat the selected learner, or it may only reproduce that learner.
    stronger_models = []
    for index, role in enumerate(COMPARED_ROLES[: len(comparisons)]):
        if all(leaderboard.is_outperformed(name, role) for name in baseline_names[: index + 1]):
            stronger_models.append(leaderboard.best_by_role[role])
    if stronger_models:
        caveats.append(
            "Baselines are selected on validation data; on the test rows, "
            f"{' and '.join(stronger_models)} would have been stronger."
        )

    if baselines_vary_by_split:
        caveats.append("The selected baseline varies by split, so these gains differ from the table's.")

    learner = comparisons[0]
    if learner.outcome == "better" and leaderboard.is_outperformed(learner.name, "member"):
        auxiliary_learner = leaderboard.best_by_role["member"]
        caveats.append(
            f"The {auxiliary_learner} alone beat {learner.name}, so not all of the gain is from weighting."
        )
    return caveats


def describe_near_duplicates(fraction: float, group_column: str | None) -> str:
    """Return the warning that `fraction` of the test rows have a near-duplicate in the training set."""
    remedy = "set data.group to their ID column" if group_column is None else f"set data.group={group_column}"
    return (
        f"But {fraction:.0%} of the test rows have a near-duplicate in the training set, so the scores are "
        f"optimistic for unseen groups, such as new customers. To test on unseen groups, {remedy} "
        "(groups= in Python)."
    )


def format_difference(difference: float, low: float, high: float, metric: str) -> str:
    """Format a difference in `metric` and its 95% confidence interval, in one unit and one precision."""
    difference_text, low_text, high_text = format_estimate(difference, low, high, metric)
    unit = " points" if metric in PERCENTAGE_METRICS else ""
    return f"{difference_text}{unit} (95% CI {low_text} to {high_text}{unit})"


def format_estimate(estimate: float, low: float, high: float, metric: str) -> list[str]:
    """Format a difference in `metric` and its confidence bounds with the same decimals and exponent.

    Differences in `PERCENTAGE_METRICS` are converted to percentage points. Non-finite values give "n/a".

    >>> format_estimate(0.0123, 0.00456, 0.02, "auc")
    ['0.0123', '0.0046', '0.0200']
    >>> format_estimate(0.0123, nan, nan, "accuracy")
    ['1.23', 'n/a', 'n/a']
    """
    values = [estimate, low, high]
    if metric in PERCENTAGE_METRICS:
        return [f"{100 * value:z.2f}" if isfinite(value) else "n/a" for value in values]

    magnitude = max((abs(value) for value in values if isfinite(value)), default=0) or 1
    is_fixed_point = MIN_FIXED_POINT_MAGNITUDE < magnitude < MAX_FIXED_POINT_MAGNITUDE
    exponent = 0 if is_fixed_point else floor(log10(magnitude))
    suffix = "" if is_fixed_point else f"e{exponent:+03d}"

    decimals = _count_decimals(magnitude, MIN_SIGNIFICANT_DIGITS)
    # Add decimals if a small estimate would round to zero, or a narrow interval to a single value.
    for value in (abs(estimate), (high - low) / 2):
        if isfinite(value) and value > 0:
            decimals = max(decimals, _count_decimals(value, significant_digits=1))
    decimals = min(decimals, _count_decimals(magnitude, MAX_SIGNIFICANT_DIGITS))
    decimals = max(decimals + exponent, 0)
    return [f"{value / 10**exponent:z.{decimals}f}{suffix}" if isfinite(value) else "n/a" for value in values]


def _count_decimals(value: float, significant_digits: int) -> int:
    """Count the decimals that show `significant_digits` of a positive value. Negative if it is large."""
    return significant_digits - 1 - floor(log10(value))
