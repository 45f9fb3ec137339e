"""Segmentation scores as fractions, each read off one contingency table.

A table counts pixels: true segments in the rows, the background first, and predicted segments
in the columns.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.special import gammaln, xlogy

Table = Int[np.ndarray, "true predicted"]


def compute_contingency_table(
    true: Int[np.ndarray, "*s"], predicted: Int[np.ndarray, "*s"]
) -> Table:
    """Returns each label pair's pixel count, by run length, since masks are mostly constant."""
    true, predicted = true.ravel(), predicted.ravel()
    changes = (true[1:] != true[:-1]) | (predicted[1:] != predicted[:-1])
    ends = np.append(np.flatnonzero(changes), len(true) - 1)
    coordinates = true[ends].astype(np.intp), predicted[ends].astype(np.intp)
    table = np.zeros([axis.max() + 1 for axis in coordinates], np.int64)
    np.add.at(table, coordinates, np.diff(ends, prepend=-1))
    return table


def compute_ari(table: Table) -> float:
    """Returns the adjusted Rand index, or 1 where it is undefined."""

    def count_pairs(counts: np.ndarray) -> int:
        return sum(count * (count - 1) for count in counts[counts > 1].tolist())

    # Python's integers keep the products exact. A long video's pairs would overflow int64.
    both, true, predicted = count_pairs(table), count_pairs(table.sum(1)), count_pairs(table.sum(0))
    total = count_pairs(table.sum(keepdims=True))
    denominator = (true + predicted) * total - 2 * true * predicted
    return 2 * (both * total - true * predicted) / denominator if denominator else 1.0


def compute_ami(table: Table) -> float:
    """Returns adjusted mutual information, normalized by the mean entropy, or 1 if undefined."""
    table = table[table.any(1)][:, table.any(0)]
    if np.count_nonzero(table) == len(table) == table.shape[1]:
        return 1.0  # the same partition, which covers every case of 0 / 0
    true, predicted = table.sum(1), table.sum(0)
    entropies = _compute_entropy(true) + _compute_entropy(predicted)
    expected = _compute_expected_mutual_information(true, predicted)
    return float((entropies - _compute_entropy(table) - expected) / (entropies / 2 - expected))


def _compute_entropy(counts: np.ndarray) -> float:
    probabilities = counts / counts.sum()
    return -xlogy(probabilities, probabilities).sum()


def _compute_expected_mutual_information(
    true: Int[np.ndarray, " true"], predicted: Int[np.ndarray, " predicted"]
) -> float:
    """Returns the mean over random labellings of these sizes, whose overlaps are hypergeometric."""
    total = true.sum()
    a, b = (sizes.ravel() for sizes in np.meshgrid(true, predicted))
    mean = a * b / total
    # Overlaps further than this from their mean have a probability below 1e-12.
    radius = 8 * np.sqrt(mean * (1 - np.maximum(a, b) / total)) + 16
    low = np.maximum(np.maximum(1, a + b - total), mean - radius).astype(int)
    high = np.minimum(np.minimum(a, b), mean + radius).astype(int)
    log_normalizer = gammaln([a + 1, b + 1, total - a + 1, total - b + 1]).sum(0) - gammaln(
        total + 1
    )

    std = np.sqrt(mean * (1 - a / total) * (1 - b / total))
    # The terms form a smooth bell, whose sum two points per standard deviation give to rounding.
    stride = np.where(std < 8, 1, std // 2).astype(int)
    lengths = (high - low) // stride + 1
    pair_index = np.repeat(np.arange(len(a)), lengths)
    n = low[pair_index] + stride[pair_index] * (
        np.arange(len(pair_index)) + (lengths - lengths.cumsum())[pair_index]
    )
    a, b = a[pair_index], b[pair_index]
    log_p = log_normalizer[pair_index] - gammaln(
        [n + 1, a - n + 1, b - n + 1, total - a - b + n + 1]
    ).sum(0)
    return (stride[pair_index] * n / total * np.log(n / mean[pair_index]) * np.exp(log_p)).sum()


def compute_iou(table: Table) -> Float[np.ndarray, "true predicted"]:
    union = table.sum(1, keepdims=True) + table.sum(0) - table
    return table / np.maximum(union, 1)


def compute_mbo(overlaps: Float[np.ndarray, "true predicted"]) -> float:
    """Returns the mean of each true segment's best IoU, or NaN with no true segment."""
    return float(overlaps.max(1).mean()) if len(overlaps) else np.nan


def compute_miou(overlaps: Float[np.ndarray, "true predicted"]) -> float:
    """Returns the mean IoU under the best one-to-one matching; an unmatched segment scores 0."""
    matched = overlaps[linear_sum_assignment(overlaps, maximize=True)]
    return float(matched.sum() / len(overlaps)) if len(overlaps) else np.nan


def compute_codit_miou(table: Table) -> float:
    """Returns CODiT's mIoU: over non-empty objects, matched on intersection instead of IoU."""
    if not len(objects := 1 + np.flatnonzero(table[1:].any(axis=1))):
        return np.nan
    matched = compute_iou(table)[objects][linear_sum_assignment(table[objects], maximize=True)]
    return float(matched.sum() / len(objects))
