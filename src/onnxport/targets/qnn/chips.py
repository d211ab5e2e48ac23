"""Qualcomm's chips, and the number formats of their NPU (the Hexagon tensor processor, HTP)."""

from onnxport.errors import OnnxportError, did_you_mean

SOC_MODELS = {
    "qcs6490": 35,  # The SDK knows it as SM7325.
    "qcs8300": 82,
    "qcs8550": 66,
    "qcs9100": 77,
    "sa8255": 52,
    "sa8295": 39,
    "sc8380xp": 60,
    "sc8480xp": 88,
    "sm7325": 35,
    "sm7675": 70,
    "sm8450": 36,
    "sm8475": 42,
    "sm8550": 43,
    "sm8635": 68,
    "sm8650": 57,
    "sm8750": 69,
    "sm8850": 87,
}
"""The numbers of Qnn_SocModel_t. The provider takes names too, but passes over one that it does not know."""
CHIPS = tuple(SOC_MODELS)
WITHOUT_FP16 = ("qcs6490", "sm7325", "sm7675", "sm8635")


def find_chip(chip: str | None) -> str:
    known = ", ".join(CHIPS)
    if chip is None:
        raise OnnxportError("--to qnn needs --chip: a context file is compiled for one chip.", f"Choose from: {known}")
    if chip not in CHIPS:
        raise OnnxportError(
            f"--chip {chip}: that is not one of the Qualcomm chips that onnxport builds for.",
            did_you_mean(chip, CHIPS, f"Name one of: {known}"),
        )
    return chip
