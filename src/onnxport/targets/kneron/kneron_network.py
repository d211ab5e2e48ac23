"""The compiled model on a Kneron device, through Kneron PLUS.

The processing steps have resized and padded the picture, so the device must do neither: by default it would pad at the
corner. It only normalises.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import kp
import numpy as np

TIMEOUT_MILLISECONDS = 10000
SCALE_TOLERANCE = 0.01  # About one step of a signed byte.


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except kp.ApiKPException as error:
        raise RuntimeError(f"The device cannot load or run the model. Kneron PLUS says:\n  {error}") from None


def check_scale(node: Any, radix: int, path: Path) -> None:
    """Raise unless the input `node` has scale 1 and this radix.

    The device only shifts the pixels. The compiled model's own scale must do the rest of the normalisation.
    """
    for each in node.quantization_parameters.v1.quantized_fixed_point_descriptor_list:
        if abs(each.scale.value * 2.0 ** (each.radix - radix) - 1) > SCALE_TOLERANCE:
            raise RuntimeError(
                f"{path} takes its input with scale {each.scale.value:g} and radix {each.radix}, and the device gives "
                f"scale 1 and radix {radix}.\n  Compile it again. Prepare the calibration pictures as the manifest "
                "says, with some black and some white in them."
            )


class Network:
    def __init__(
        self,
        path: Path,
        inputs: list[str],
        outputs: list[str],
        normalize_mode: str,
        input_radix: int,
        output_order: str,
        shapes: list[list[int]],
    ) -> None:
        self.mode, self.order = getattr(kp.NormalizeMode, normalize_mode), getattr(kp.ChannelOrdering, output_order)
        with explained():
            self.device = kp.core.connect_devices(usb_port_ids=[0])  # The first that it finds.
            kp.core.set_timeout(device_group=self.device, milliseconds=TIMEOUT_MILLISECONDS)
            if firmware := os.environ.get("KNERON_SCPU_FIRMWARE"):
                kp.core.load_firmware_from_file(self.device, firmware, os.environ.get("KNERON_NCPU_FIRMWARE", ""))
            models = kp.core.load_model_from_file(device_group=self.device, file_path=str(path)).models
        names = [node.name for node in models[0].output_nodes]
        if len(models) != 1 or len(names) != len(outputs):
            raise RuntimeError(f"{path} is not the model of this program. Compile the bundle's file alone.")
        for node in models[0].input_nodes:
            check_scale(node, input_radix, path)
        # The compiler may reorder the outputs. Where it has also dropped their names, only the order is left.
        self.nodes = [names.index(name) if name in names else at for at, name in enumerate(outputs)]
        self.model_id, self.shapes = models[0].id, shapes

    def image_of(self, batch: Any) -> Any:
        """Wrap one picture for the device, with a fourth channel unless it is grey.

        The device has no format with three bytes a pixel. It hands the channels on in the order that they have.
        Kneron's table of formats says so. Its Python tutorial calls this format BGRA: if that is right, a check of
        the device reports swapped channels.
        """
        pixels = np.rint(batch[0]).clip(0, 255).astype(np.uint8) if batch.dtype != np.uint8 else batch[0]
        is_grey = pixels.shape[2] == 1
        return kp.GenericInputNodeImage(
            image=np.ascontiguousarray(pixels if is_grey else np.pad(pixels, ((0, 0), (0, 0), (0, 1)))),
            image_format=kp.ImageFormat.KP_IMAGE_FORMAT_RAW8 if is_grey else kp.ImageFormat.KP_IMAGE_FORMAT_RGBA8888,
            resize_mode=kp.ResizeMode.KP_RESIZE_DISABLE,
            padding_mode=kp.PaddingMode.KP_PADDING_DISABLE,
            normalize_mode=self.mode,
        )

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        images = [self.image_of(batch) for batch in feeds.values()]
        with explained():
            request = kp.GenericImageInferenceDescriptor(model_id=self.model_id, input_node_image_list=images)
            kp.inference.generic_image_inference_send(self.device, request)
            raw = kp.inference.generic_image_inference_receive(self.device)
            nodes = [kp.inference.generic_inference_retrieve_float_node(at, raw, self.order) for at in self.nodes]
        arrays = [node.ndarray if hasattr(node, "ndarray") else node.data for node in nodes]  # 3.1.2 renamed it.
        return [np.asarray(array, np.float32).reshape(self.shapes[at]) for at, array in enumerate(arrays)]

    def close(self) -> None:
        with explained():
            kp.core.disconnect_devices(self.device)
