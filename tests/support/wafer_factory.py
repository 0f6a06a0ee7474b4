"""Simulates the sites and defects of a 300 mm wafer, with random defects and planted patterns."""

from itertools import product

import numpy as np

from simref.analysis.sites import Site

DIE_PITCH_UM = (12_000.0, 15_000.0)
FIELD_UM = 5.12
DIES = [
    (x, y)
    for x, y in product(range(-13, 13), range(-10, 10))
    if np.hypot((abs(x + 0.5) + 0.5) * DIE_PITCH_UM[0], (abs(y + 0.5) + 0.5) * DIE_PITCH_UM[1]) < 148_000
]
# The number of sites in each die, by the die's indices.
PLANS = {
    "1 site a die": lambda x, y: 1,
    "4 sites a die": lambda x, y: 4,
    "Every third die": lambda x, y: 4 * ((x + y) % 3 == 0),
    "Uneven: 12 or 1": lambda x, y: 12 if 0 <= x < 5 and 0 <= y < 4 else 1,
}


class SimulatedWafer:
    """Each `add_` method returns the (site index, defect index) of its defects."""

    def __init__(self, plan, random_defect_count, seed, fragment_mean=1):
        self.rng = rng = np.random.default_rng(seed)
        origins = rng.uniform(100, 11_000, (12, 2))
        self.dies, self.origins = map(
            np.array, zip(*((die, origin) for die in DIES for origin in origins[: PLANS[plan](*die)]), strict=True)
        )
        self.centres = self.dies * DIE_PITCH_UM + self.origins
        self.defects = [[] for _ in self.dies]
        for site in rng.integers(len(self.dies), size=random_defect_count):
            offset = rng.uniform(0, FIELD_UM, 2)
            for _ in range(1 + rng.poisson(fragment_mean - 1)):
                self.add_defect(site, offset + rng.normal(0, 0.05, 2))

    def add_defect(self, site, offset_um=None):
        offset_um = self.rng.uniform(0, FIELD_UM, 2) if offset_um is None else np.clip(offset_um, 0, FIELD_UM)
        self.defects[site].append(tuple((self.origins[site] + offset_um).tolist()))
        return int(site), len(self.defects[site]) - 1

    def add_repeater(self, die_count, stage_error_um):
        sites = np.flatnonzero((self.origins == self.origins[0]).all(axis=1))
        offset = self.rng.uniform(1, FIELD_UM - 1, 2)
        chosen_sites = self.rng.choice(sites, die_count, replace=False)
        return {self.add_defect(site, offset + self.rng.normal(0, stage_error_um, 2)) for site in chosen_sites}

    def add_cluster(self, defect_count, radius_um, centre_um=None):
        centre_um = self.rng.uniform(-80_000, 80_000, 2) if centre_um is None else centre_um
        return self._add_to_sites(np.hypot(*(self.centres - centre_um).T) < radius_um, defect_count)

    def add_scratch(self, defect_count, length_um):
        angle = self.rng.uniform(0, np.pi)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        along, across = np.abs((self.centres - self.rng.uniform(-40_000, 40_000, 2)) @ rotation).T
        return self._add_to_sites((along < length_um / 2) & (across < 6000), defect_count)

    def _add_to_sites(self, is_selected, defect_count):
        sites = self.rng.choice(np.flatnonzero(is_selected), defect_count) if is_selected.any() else []
        return {self.add_defect(site) for site in sites}

    def build_sites(self):
        return [
            Site(tuple(die), tuple(origin), (FIELD_UM, FIELD_UM), tuple(defects))
            for die, origin, defects in zip(self.dies.tolist(), self.origins.tolist(), self.defects, strict=True)
        ]
