"""Measures how often the wafer analysis finds planted patterns, and how often it names one in random defects."""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from wafer_factory import DIE_PITCH_UM, PLANS, SimulatedWafer

from simref.analysis.excursions import WaferCount, find_excursions
from simref.analysis.patterns import find_patterns

PLANTED_PATTERNS = {
    "Repeater, 18 dies, stage error 0.2 µm": ("repeater", lambda wafer: wafer.add_repeater(18, 0.2)),
    "Repeater, 5 dies, stage error 0.02 µm": ("repeater", lambda wafer: wafer.add_repeater(5, 0.02)),
    "Cluster, 25 defects within 20 mm": ("cluster", lambda wafer: wafer.add_cluster(25, 20_000)),
    "Scratch, 25 defects over 150 mm": ("cluster", lambda wafer: wafer.add_scratch(25, 150_000)),
}
SERIES = {  # each wafer's density, as a multiple of the usual one
    "One wafer at 3 times": [1] * 20 + [3],
    "One wafer at 5 times, in the first lot of 5": [1] * 4 + [5],
    "A rise to 3 times over 10 wafers": [1] * 10 + list(np.linspace(1.2, 3, 10)),
}


def is_found(wafer: SimulatedWafer, kind: str, planted: set[tuple[int, int]]) -> bool:
    """Return whether one pattern has at least half of the planted defects."""
    patterns = find_patterns(wafer.build_sites(), DIE_PITCH_UM)
    return any(pattern.kind == kind and 2 * len(planted & set(pattern.members)) >= len(planted) for pattern in patterns)


def measure_patterns(trial_count: int) -> None:
    print("| |", " | ".join(PLANS), "|\n|---|" + "---|" * len(PLANS))
    for defect_count, fragment_mean in (30, 1), (300, 1), (30, 1.5):
        rates = [
            np.mean(
                [
                    bool(find_patterns(wafer.build_sites(), DIE_PITCH_UM))
                    for wafer in (
                        SimulatedWafer(plan, defect_count, seed, fragment_mean) for seed in range(trial_count)
                    )
                ]
            )
            for plan in PLANS
        ]
        fragments = ", in fragments" if fragment_mean > 1 else ""
        print(f"| False alarms: {defect_count} random defects{fragments} |", *(f"{rate:.1%} |" for rate in rates))
    for name, (kind, add_pattern) in PLANTED_PATTERNS.items():
        rates = []
        for plan in PLANS:
            wafers = (SimulatedWafer(plan, 30, seed) for seed in range(trial_count))
            rates.append(np.mean([is_found(wafer, kind, add_pattern(wafer)) for wafer in wafers]))
        print(f"| {name} |", *(f"{rate:.0%} |" for rate in rates))


def measure_excursions(trial_count: int) -> None:
    rng, conditions = np.random.default_rng(0), [(mean, variation) for mean in (3, 30) for variation in (0, 0.3)]

    def simulate_flags(ratios: list[float], mean: float, variation: float) -> np.ndarray:
        factors = rng.lognormal(0, variation, (trial_count, len(ratios)))
        series = rng.poisson(mean * factors * ratios).tolist()
        points = [find_excursions([WaferCount(count, 1.0) for count in counts]) for counts in series]
        return np.array([[point.excursion is not None for point in row] for row in points])

    print("\n| |", *(f"{mean} a wafer, ±{variation:.0%} |" for mean, variation in conditions))
    print("|---|" + "---|" * len(conditions))
    print("| False alarms a wafer |", *(f"{simulate_flags([1] * 50, *case).mean():.2%} |" for case in conditions))
    for name, ratios in SERIES.items():
        is_raised = np.array(ratios) > 1
        rates = [simulate_flags(ratios, *case)[:, is_raised].any(axis=1).mean() for case in conditions]
        print(f"| {name} |", *(f"{rate:.0%} |" for rate in rates))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="wafers or series for each figure")
    trials = parser.parse_args().trials
    measure_patterns(trials)
    measure_excursions(trials)
