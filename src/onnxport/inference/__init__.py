"""Running a bundle on this machine, through the processing steps that its manifest lists."""
