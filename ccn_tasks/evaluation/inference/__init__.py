"""What estimates are built from: the values of policies, calibration, and bounds on bias."""
