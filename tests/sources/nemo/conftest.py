import tarfile

import pytest
import yaml

from onnxport.sources.nemo import framework
from support import ROOT


@pytest.fixture
def without_nemo(monkeypatch):
    monkeypatch.setattr(framework, "installed_version", lambda: None)


@pytest.fixture
def digits(tmp_path_factory):
    """Unpacks the example model. `digits({"encoder.n_heads": 4})` changes its config on the way."""

    def unpack(changes=None):
        folder = tmp_path_factory.mktemp("digits")
        with tarfile.open(ROOT / "examples" / "digits.nemo") as archive:
            archive.extractall(folder, filter="data")
        config = yaml.safe_load((folder / "model_config.yaml").read_text())
        for key, value in (changes or {}).items():
            *parents, last = key.split(".")
            section = config
            for parent in parents:
                section = section[parent]
            section[last] = value
        (folder / "model_config.yaml").write_text(yaml.safe_dump(config))
        return folder

    return unpack
