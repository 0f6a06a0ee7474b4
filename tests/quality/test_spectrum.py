import numpy as np
import pytest

from simref.quality.spectrum import Spectra


def make_grating(period_px, degrees, amplitude, shape=(60, 64)):
    y, x = np.indices(shape)
    phase = (x * np.cos(np.radians(degrees)) + y * np.sin(np.radians(degrees))) / period_px
    return (0.5 + amplitude * np.cos(2 * np.pi * phase)).astype(np.float32)


@pytest.mark.parametrize("period_px", [2.5, 4.3, 7, 11])
def test_find_strongest_peaks_measures_period_and_variance_in_every_direction(period_px):
    amplitudes = np.linspace(0.1, 0.4, 12)
    images = np.array([make_grating(period_px, 15 * index, amplitude) for index, amplitude in enumerate(amplitudes)])

    peaks = Spectra(images, 0, 0.8 * period_px).find_strongest_peaks(0.8 * period_px, 1.3 * period_px)

    assert peaks.is_periodic.all()
    assert peaks.period_px == pytest.approx(np.full(12, period_px), rel=0.05)
    assert peaks.power == pytest.approx(amplitudes**2 / 2, rel=0.2)


def test_find_strongest_peaks_finds_no_periodic_peak_in_noise_and_no_peak_in_a_constant_image():
    images = np.array([np.random.default_rng(0).random((64, 64)), np.full((64, 64), 0.5)], np.float32)

    peaks = Spectra(images, 0, 4).find_strongest_peaks(4, 12)

    assert peaks.is_periodic.tolist() == [False, False]
    assert peaks.power[0] > 0 == peaks.power[1]
