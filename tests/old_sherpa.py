"""Another release of sherpa-onnx, for the worker that runs it."""

import subprocess
import sys


def use_sherpa(version, folder, monkeypatch):
    place = folder / f"sherpa-{version}"
    subprocess.run([sys.executable, "-m", "pip", "install", "--target", place, f"sherpa-onnx=={version}"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(place))
