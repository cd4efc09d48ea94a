"""Statistics over seeds, with confidence intervals that keep 95% coverage from two seeds on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from jaxpg.core import validation

BANDS = ("ci", "std")
# With fewer seeds, even the range of all values misses the median more than 5% of the time.
MIN_SEEDS_FOR_ORDER_STATISTICS = 6
# With fewer seeds, the mean's half-width times this factor covers the median and the
# interquartile mean of normal data.
SMALL_SAMPLE_FACTOR = 1.1
RESAMPLE_COUNT = 2000
RESAMPLE_CHUNK_SIZE = 100


class Interval(NamedTuple):
    """A statistic over seeds with its band. Each field is a scalar or an array of one shape.

    Attributes:
        value: The statistic.
        low: The lower end of the band. It is NaN for a single seed.
        high: The upper end of the band. It is NaN for a single seed.
    """

    value: Any
    low: Any
    high: Any


def compute_iqm(values: np.ndarray) -> np.ndarray:
    """Return the interquartile mean of `values` along axis 0.

    It is the mean of the quantile function from ¼ to ¾, so a value at a quartile has a
    fractional weight.
    """
    weights = 2 * np.diff(np.clip(np.linspace(0, 1, len(values) + 1), 0.25, 0.75))
    is_inner = weights > 1e-12  # A trimmed value may be infinite, and 0 · inf is NaN.
    iqm = np.average(np.sort(values, axis=0)[is_inner], axis=0, weights=weights[is_inner])
    return np.where(np.isnan(values).any(axis=0), np.nan, iqm)[()]


STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "mean": lambda values: np.mean(values, axis=0),
    "median": lambda values: np.median(values, axis=0),
    "iqm": compute_iqm,
}


def interval(values: Any, statistic: str = "mean", band: str = "ci") -> Interval:
    """Return a statistic over seeds, with a confidence interval or a standard deviation.

    The mean has Student's t interval. From 6 seeds on, the median has the interval of
    Hettmansperger and Sheather, and the interquartile mean that of Tukey and McLaughlin. With 2
    to 5 seeds, both have 1.1 times the half-width of the mean's.

    Args:
        values: An array of shape `[seeds, ...]`.
        statistic: `"mean"`, `"median"` or `"iqm"`, the interquartile mean.
        band: `"ci"` for a 95% confidence interval, or `"std"` for one standard deviation of the
            seeds on each side.

    Returns:
        An `Interval` with the fields `value`, `low` and `high`, each of shape `[...]`. The ends are
        NaN for a single seed, and wherever a seed's value is not finite.

    Raises:
        ValueError: If `statistic` or `band` is unknown, or `values` has no seeds.
    """
    statistic = validation.validate_choice("statistic", statistic, STATISTICS)
    band = validation.validate_choice("band", band, BANDS)
    values = np.asarray(values, float)
    if values.ndim == 0 or len(values) == 0:
        raise ValueError(
            f"values has the shape {values.shape}: pass an array with a row for each seed"
        )
    with np.errstate(invalid="ignore"):
        center = STATISTICS[statistic](values)
    is_finite = np.isfinite(values).all(axis=0)
    ends = _compute_band(np.where(is_finite, values, 0), center, statistic, band)
    return Interval(center, *(np.where(is_finite, end, np.nan)[()] for end in ends))


def _compute_band(values: np.ndarray, center: Any, statistic: str, band: str) -> tuple[Any, Any]:
    """Return the ends of `band` around `center`, the `statistic` of the finite `values`."""
    seed_count = len(values)
    if seed_count == 1:
        half_width = np.nan
    elif band == "std":
        half_width = values.std(axis=0, ddof=1)
    elif statistic == "mean" or seed_count < MIN_SEEDS_FOR_ORDER_STATISTICS:
        factor = 1 if statistic == "mean" else SMALL_SAMPLE_FACTOR
        half_width = factor * stats.t.ppf(0.975, seed_count - 1) * _compute_standard_error(values)
    elif statistic == "iqm":
        winsorized = np.clip(values, *np.quantile(values, [0.25, 0.75], axis=0, method="hazen"))
        half_width = stats.t.ppf(0.975, seed_count / 2) * 2 * _compute_standard_error(winsorized)
    else:
        # The ends are at fixed fractional ranks, which are the interval's ends for 0, …, n − 1.
        ranks = np.array(stats.mstats.median_cihs(np.arange(seed_count, dtype=float)))
        low, high = np.quantile(values, ranks / (seed_count - 1), axis=0)
        return low, high
    return center - half_width, center + half_width


def _compute_standard_error(values: np.ndarray) -> np.ndarray:
    return values.std(axis=0, ddof=1) / np.sqrt(len(values))


def compute_stratified_interval(
    compute_statistic: Callable[..., np.ndarray], *samples: np.ndarray
) -> Interval:
    """Return a statistic of `samples`, with a 95% bootstrap interval stratified by task.

    Percentile intervals are too narrow with few seeds. So each resample draws n − 1 of n seeds
    (McCarthy and Snowden 1985), and the percentile levels come from Student's t (Hesterberg 2015).

    Args:
        compute_statistic: Maps one `[seeds, tasks, resamples]` array per sample to
            `[..., resamples]`.
        samples: Arrays of shape `[seeds, tasks]`.
    """
    value = compute_statistic(*(sample[..., None] for sample in samples))[..., 0]
    degrees_of_freedom = min(sample.size - sample.shape[1] for sample in samples)
    if degrees_of_freedom == 0:
        return Interval(value[()], value + np.nan, value + np.nan)
    rng = np.random.default_rng(0)

    def resample_seeds(sample: np.ndarray) -> np.ndarray:
        seed_count, task_count = sample.shape
        indices = rng.integers(seed_count, size=(seed_count - 1, task_count, RESAMPLE_CHUNK_SIZE))
        return np.take_along_axis(sample[..., None], indices, axis=0)

    chunks = [
        compute_statistic(*map(resample_seeds, samples))
        for _ in range(RESAMPLE_COUNT // RESAMPLE_CHUNK_SIZE)
    ]
    levels = stats.norm.cdf(stats.t.ppf([0.025, 0.975], degrees_of_freedom))
    return Interval(value[()], *np.quantile(np.concatenate(chunks, axis=-1), levels, axis=-1))
