"""Running a bundle on this machine, through the host steps that its manifest lists."""
