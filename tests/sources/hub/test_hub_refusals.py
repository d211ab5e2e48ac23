"""What the hub source does not open. Nothing of a model's own runs, and no pickle is read."""

import json

import pytest
import torch

import hub_models
import onnxport
from hub_models import edit


def refusal(folder, **options):
    with pytest.raises(onnxport.OnnxportError) as caught:
        onnxport.export(folder, **{"to": "onnx", "out": folder.with_name("out")} | options)
    return str(caught.value)


@pytest.fixture
def model(tmp_path):
    return hub_models.resnet(tmp_path / "model")


def test_pickled_weights_are_refused_and_the_remedy_works(model, tmp_path):
    from transformers import ResNetForImageClassification

    from onnxport.formats.hub import HubFolder

    torch.save(ResNetForImageClassification.from_pretrained(model).state_dict(), model / "pytorch_model.bin")
    (model / "model.safetensors").rename(tmp_path / "elsewhere")
    assert "Pickled weights, such as pytorch_model.bin, are not loaded" in refusal(model)
    ResNetForImageClassification.from_pretrained(model).save_pretrained(tmp_path / "again", max_shard_size=2000)
    assert len(HubFolder(tmp_path / "again").weights()) > 1


@pytest.mark.parametrize("where", ["config.json", "preprocessor_config.json", "modules.json"])
def test_a_models_own_code_never_runs(tmp_path, where):
    folder = (hub_models.sentence_encoder if where == "modules.json" else hub_models.resnet)(tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: ...")
    if where == "modules.json":
        (folder / where).write_text(json.dumps([{"name": "0", "path": "", "type": "own.Own"}]))
    else:
        auto_map = dict.fromkeys(["AutoConfig", "AutoModelForImageClassification", "AutoImageProcessor"], "own.Own")
        edit(folder / where, auto_map=auto_map, model_type="own", image_processor_type="Own")
        edit(folder / "config.json", model_type="own")
    assert "needs Python code from its own repository" in refusal(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"depths": [2]}, "has no weights for resnet.encoder.stages.0.layers.1"),
        ({"architectures": ["GPT2LMHeadModel"]}, "is a GPT2LMHeadModel"),
        ({"quantization_config": {"bits": 4}}, "is quantised already"),
        ({"transformers_weights": "adapter_model.bin"}, "other files than model.safetensors"),
        ({"num_channels": 1}, "takes 1 channels"),
        ({"hidden_sizes": "wide"}, "transformers cannot read"),
    ],
)
def test_a_config_that_does_not_fit_is_named(model, settings, cause):
    edit(model / "config.json", **settings)
    assert cause in refusal(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mean": 127.5}, "--mean does not apply from hub"),
        ({"task": "segmentation"}, "is a model for classification"),
        ({"score_threshold": 0.3}, "--score-threshold is for detection"),
        ({"shape": "64x64"}, "gives 32x32"),
        ({"dynamic": "height,width"}, "Give only --dynamic batch"),
    ],
)
def test_an_option_that_contradicts_the_files_is_named(model, options, cause):
    assert cause in refusal(model, **options)


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_a_file_that_was_cut_short_is_bad_input(model, name):
    (model / name).write_bytes((model / name).read_bytes()[:40])
    assert str(model) in refusal(model)


def test_a_folder_without_its_processor_says_how_to_add_it(model):
    (model / "preprocessor_config.json").unlink()
    assert "Save the image processor into the model's folder" in refusal(model)
