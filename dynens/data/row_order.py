"""The choice among several possible alignments of a file of predictions, by how they predict the target."""

import numpy as np
import pandas as pd
from scipy.stats import kruskal

from dynens.data.join_table import Alignment, JoinTable
from dynens.data.output_parsing import OutputSpec
from dynens.data.raw_rows import RawRows
from dynens.validation.alignment import MAX_CHECKED_COLUMNS, is_significant_increase

_TARGET_BIN_COUNT = 4


def select_alignment(
    table: JoinTable, file: RawRows, alignments: list[Alignment], outputs: pd.DataFrame, spec: OutputSpec
) -> Alignment:
    """Return the alignment under which `outputs` clearly predict the target best, or else the default one.

    Raise ValueError if `alignments` differ, and there is neither.
    """
    distinct_alignments: dict[bytes, Alignment] = {}
    for alignment in alignments:
        key = alignment.indices[table.required_indices].astype(np.intp).tobytes()
        distinct_alignments.setdefault(key, alignment)
    first, *others = distinct_alignments.values()
    if not others:
        return first

    target_name = table.rows.match_columns([spec.target_name]).get(spec.target_name)
    if target_name:
        target = _group_target(table.rows, target_name, spec)
        scored_alignments = [
            (_compute_association(outputs, target, alignment), alignment) for alignment in (first, *others)
        ]
        scored_alignments.sort(key=lambda scored_alignment: -scored_alignment[0])
        (best_statistic, best_alignment), (second_statistic, _), *_ = scored_alignments
        if is_significant_increase(best_statistic, second_statistic, target.nunique()):
            return best_alignment
    if first.is_default:
        return first
    raise ValueError(
        f"The rows of {file.path.name!r} may match the table by {first.basis} or by {others[0].basis}, "
        "which differ. Add an ID column to both, or save both with their index."
    )


def _group_target(rows: RawRows, name: str, spec: OutputSpec) -> pd.Series:
    """Return each row's class or, in regression, its quantile bin."""
    if spec.classes is not None:
        return rows.normalize_cells(name)
    return (rows.get_values(name).rank(pct=True) * _TARGET_BIN_COUNT).map(np.ceil)


def _compute_association(outputs: pd.DataFrame, target: pd.Series, alignment: Alignment) -> float:
    """Compute the largest Kruskal-Wallis statistic of a column of the aligned `outputs` by `target`."""
    aligned_outputs = outputs.iloc[:, :MAX_CHECKED_COLUMNS].reindex(alignment.indices).set_axis(target.index)
    statistics = [0.0]
    for _, column in aligned_outputs.items():
        ranks = column[target.notna()].dropna().rank()
        samples = [sample for _, sample in ranks.groupby(target)]
        if len(samples) > 1 and ranks.nunique() > 1:
            statistics.append(float(kruskal(*samples).statistic))
    return max(statistics)
