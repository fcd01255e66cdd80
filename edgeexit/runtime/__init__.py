"""Running a bundle: preprocessing, segment execution, planning and calibration."""
