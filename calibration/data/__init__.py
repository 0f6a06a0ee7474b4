"""Reading, sampling and measuring the calibration frames."""
