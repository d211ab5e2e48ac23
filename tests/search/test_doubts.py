"""A doubt belongs to the trial that raised it."""

from dataclasses import replace

import pytest

import onnxport
from onnxport.core.target import MixedSchemes
from onnxport.targets.onnx import target as onnx_target
from support import EXAMPLE


@pytest.fixture
def export_doubting(monkeypatch, out, photos):
    def export(is_doubted, **options):
        real_plan = onnx_target.TARGET.quantization_plan

        def plan(model, options, job):
            def doubted(scheme):
                if isinstance(scheme, MixedSchemes):
                    return replace(scheme, scheme=lambda count: doubted(scheme.scheme(count)))

                def build(folder, calibration):
                    if is_doubted(scheme):
                        job.doubt(f"Doubt of {scheme.name}.")
                    return scheme.build(folder, calibration)

                return replace(scheme, build=build)

            found = real_plan(model, options, job)
            return replace(found, schemes=[*map(doubted, found.schemes)])

        monkeypatch.setattr(onnx_target.TARGET, "quantization_plan", plan)
        settings = {"mean": 127.5, "std": 128, "samples": photos, "min_agreement": 0.5}
        return onnxport.export(EXAMPLE, to="onnx", out=out, **settings, **options)

    return export


def test_the_search_goes_on_to_a_trial_without_a_doubt(export_doubting):
    result = export_doubting(lambda scheme: scheme.precision == "int8", precision="auto")
    assert (result.verdict, result.target.precision) == ("passed", "fp16"), result.reason
    assert result.budget.trials[0].reason == "Doubt of int8."


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_where_all_have_one_the_smallest_is_kept_with_only_its_own(export_doubting, precision):
    result = export_doubting(lambda scheme: True, precision=precision)
    assert (result.verdict, result.reason) == ("inconclusive", "Doubt of int8.")
    assert not any("too little margin" in warning for warning in result.warnings)
