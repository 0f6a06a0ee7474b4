"""Finds clusters: regions of a wafer, or single frames, with far more defects for their inspected area."""

import math
from collections.abc import Iterator

import numpy as np

from simref.analysis.scan import assign_cells, compute_log_p_values
from simref.analysis.sites import SiteArrays

MIN_DEFECT_COUNT = 5
MIN_SITE_COUNT = 3  # of defective sites, in a cluster that spans sites
MIN_DENSITY_RATIO = 2.0  # with many defects, a slight gradient is significant, but it is no cluster
SIGNIFICANCE_LEVEL = 0.01  # the highest probability that a wafer with random defects has a cluster
CELL_SIZE_RATIO = 1.5
MAX_CELL_SIZE_COUNT = 36
SITE_COUNT_QUANTILE, CAP_MARGIN = 0.99, 2
PRIOR_SITE_COUNT = (
    4  # of sites with one defect, so that a wafer's only defective site has something to be compared with
)
MAX_REGION_COUNT = 100


def find_clusters(arrays: SiteArrays, is_candidate: np.ndarray) -> list[np.ndarray]:
    """Return the defect indices of each cluster, among the defects that the bool array `is_candidate` selects."""
    areas = arrays.compute_areas()
    counts = np.bincount(arrays.site_indices[is_candidate], minlength=len(areas))
    if counts.sum() < MIN_DEFECT_COUNT:
        return []
    labels = np.zeros(len(areas), np.int64)  # each site's cluster, from 1
    for label, sites in enumerate(_find_regions(arrays.compute_wafer_centres(), areas, _cap_counts(counts, areas)), 1):
        labels[sites] = label

    dense_sites = _find_dense_sites(areas, counts * (labels == 0))
    labels[dense_sites] = labels.max() + 1 + np.arange(len(dense_sites))

    defect_labels = labels[arrays.site_indices] * is_candidate
    groups = np.split(np.argsort(defect_labels, kind="stable"), np.cumsum(np.bincount(defect_labels))[:-1])
    return [members for members in groups[1:] if len(members) >= MIN_DEFECT_COUNT]


def _find_dense_sites(areas: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the sites that each hold a whole cluster, such as a short scratch.

    Only the defects after a site's first are compared, because on some layers most defects are detected in fragments.
    """
    extra_counts = np.maximum(counts - 1, 0)
    fractions = areas / (areas[counts > 0].sum() + PRIOR_SITE_COUNT * np.median(areas))
    sites = np.flatnonzero(counts >= np.maximum(MIN_DEFECT_COUNT, MIN_DENSITY_RATIO * counts.sum() * fractions))
    log_p_values = compute_log_p_values(extra_counts[sites], extra_counts.sum(), fractions[sites])
    return sites[log_p_values < math.log(SIGNIFICANCE_LEVEL / 2)]


def _cap_counts(counts: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Limit each count to just above a Poisson quantile, so that one shattered defect does not make a region dense."""
    # The fraction of clean sites estimates the mean whatever the fragments, unless there are hardly any.
    clean_fraction = np.mean(counts == 0)
    mean = -math.log(clean_fraction) if clean_fraction > 0.1 else float(np.median(counts))
    cap, probability = 0, math.exp(-mean)
    while cap < 1 or probability < SITE_COUNT_QUANTILE:
        cap += 1
        probability += math.exp(cap * math.log(mean) - mean - math.lgamma(cap + 1))
    return np.minimum(counts, np.ceil(cap * areas / np.median(areas) - 1e-6) + CAP_MARGIN).astype(np.int64)


def _find_regions(centres: np.ndarray, areas: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Return the site indices of each dense region. Each is tested against the sites that no other has claimed."""
    grids = list(_build_grids(centres, counts))
    log_level = math.log(SIGNIFICANCE_LEVEL / 2 / max(len(grids), 1))
    labels = np.zeros(len(areas), np.int64)
    for label in range(1, MAX_REGION_COUNT + 1):
        free_areas, free_counts = areas * (labels == 0), counts * (labels == 0)
        log_p_value, sites = min(
            (_find_best_cell(cell_indices, free_areas, free_counts) for cell_indices in grids),
            key=lambda cell: cell[0],
            default=(0.0, labels[:0]),
        )
        if log_p_value >= log_level:
            break
        sites = _fit_ellipse(centres, free_areas, free_counts, sites)
        # A ring or a long scratch is found in parts, which are joined where they touch.
        lower, upper = centres[sites].min(axis=0), centres[sites].max(axis=0)
        margin = (upper - lower).max() / 4
        is_near = ((centres >= lower - margin) & (centres <= upper + margin)).all(axis=1)
        labels[np.isin(labels, labels[is_near & (labels > 0) & (counts > 0)])] = label
        labels[sites] = label
    return [np.flatnonzero(labels == label) for label in np.unique(labels[labels > 0])]


def _build_grids(centres: np.ndarray, counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each site's cell index in ever finer grids, until no cell has enough defective sites."""
    cell_size = np.ptp(centres, axis=0).max() / 2
    for _ in range(MAX_CELL_SIZE_COUNT if cell_size > 0 else 0):
        grids = [cell_indices for _, cell_indices in assign_cells(centres, cell_size)]
        if all(np.bincount(grid, counts > 0).max() < MIN_SITE_COUNT for grid in grids):
            return
        yield from grids
        cell_size /= CELL_SIZE_RATIO


def _find_best_cell(cell_indices: np.ndarray, areas: np.ndarray, counts: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the log p-value and the site indices of a grid's most significant cell. Claimed sites have no area."""
    total_count, cell_counts = int(counts.sum()), np.bincount(cell_indices, counts).astype(np.int64)
    fractions = np.bincount(cell_indices, areas) / (areas.sum() or 1)
    candidates = np.flatnonzero(
        (np.bincount(cell_indices, counts > 0) >= MIN_SITE_COUNT)
        & (cell_counts * (1 - fractions) >= MIN_DENSITY_RATIO * (total_count - cell_counts) * fractions)
    )
    if not len(candidates):
        return 0.0, candidates
    # Defects that come in fragments are fewer independent events. The sites outside a cell show how many fewer,
    # together with one assumed site that has two.
    other_counts = total_count - cell_counts[candidates]
    other_squares = counts @ counts - np.bincount(cell_indices, counts * counts)[candidates]
    other_site_counts = np.count_nonzero(areas) - np.bincount(cell_indices, areas > 0)[candidates]
    dispersions = np.maximum((other_squares + 4) / (other_counts + 2) - other_counts / (other_site_counts + 1), 1)
    log_p_values = compute_log_p_values(
        cell_counts[candidates] / dispersions, total_count / dispersions, fractions[candidates]
    )
    return log_p_values.min(), np.flatnonzero((cell_indices == candidates[log_p_values.argmin()]) & (areas > 0))


def _fit_ellipse(centres: np.ndarray, areas: np.ndarray, counts: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Replace the square cell `sites` by the ellipse around its defects that has the highest likelihood ratio."""
    free_sites, total_count, total_area = np.flatnonzero(areas), counts.sum(), areas.sum()
    best_ratio = _compute_log_likelihood_ratios(counts[sites].sum(), areas[sites].sum() / total_area, total_count)
    for _ in range(8):
        offsets = centres - np.average(centres[sites], axis=0, weights=counts[sites])
        covariance = (offsets[sites].T * counts[sites]) @ offsets[sites]
        inverse = np.linalg.inv(covariance + np.eye(2) * (1e-3 * np.trace(covariance) + 1e-9))
        order = free_sites[np.argsort(((offsets @ inverse) * offsets).sum(axis=1)[free_sites], kind="stable")]
        ratios = _compute_log_likelihood_ratios(counts[order].cumsum(), areas[order].cumsum() / total_area, total_count)
        if ratios.max() <= best_ratio:
            break
        best_ratio, sites = ratios.max(), order[: ratios.argmax() + 1]
    return sites


def _compute_log_likelihood_ratios(counts: np.ndarray, area_fractions: np.ndarray, total_count: int) -> np.ndarray:
    """Return Kulldorff's statistic for regions with these `counts`, or 0 where the density is not raised."""
    expected = total_count * np.clip(area_fractions, 1e-300, 1 - 1e-12)
    other_counts = total_count - counts
    inside = counts * np.log(np.maximum(counts, 1) / expected)
    outside = other_counts * np.log(np.maximum(other_counts, 1) / (total_count - expected))
    return np.where(counts > expected, inside + outside, 0.0)
