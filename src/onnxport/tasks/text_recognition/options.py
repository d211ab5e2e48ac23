"""The options of text recognition. The picture options override PaddleOCR's preparation."""

from onnxport.options.dense import Classes, ImageOptions, ShapeOptions


class TextRecognitionOptions(ImageOptions, ShapeOptions):
    classes: Classes = None
