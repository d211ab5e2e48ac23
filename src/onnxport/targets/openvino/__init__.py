"""Intel's OpenVINO as a target."""
