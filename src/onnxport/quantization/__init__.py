"""The quantisation stage: calibrate a float graph under a runtime's rules, repair it, and write it as QDQ."""
