"""Raises the thresholds of a frame that is noisier than the calibration frames, to hold its false-alarm rate."""

import msgspec


class NoiseCompensation(msgspec.Struct, frozen=True):
    """A ramp over a frame's measured noise, which is a fraction of full scale."""

    start_noise: float  # the highest noise in calibration
    end_noise: float
    max_factor: float  # how much higher clean frames score at `end_noise`

    def compute_factor(self, noise: float) -> float:
        """Return the multiplier of the thresholds: 1 up to `start_noise`, and `max_factor` from `end_noise`."""
        position = (noise - self.start_noise) / (self.end_noise - self.start_noise)
        return 1 + (self.max_factor - 1) * min(max(position, 0), 1)
