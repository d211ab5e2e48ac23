"""Let PyPI's torchvision import beside a CPU build of torch, in the development environment.

Its compiled operators do not load there, and its import then fails where it describes them for torch.compile. timm
needs only its Python code, but NeMo and MMSegmentation also import it when they find it.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

trial = subprocess.run([sys.executable, "-c", "import torchvision"], capture_output=True, text=True, check=False)
if "operator torchvision::nms does not exist" in trial.stderr:
    registrations = Path(find_spec("torchvision").origin).with_name("_meta_registrations.py")
    registrations.unlink()  # An installer may have linked it to a shared cache.
    registrations.write_text(f'"""Emptied by {Path(__file__).name}."""\n')
