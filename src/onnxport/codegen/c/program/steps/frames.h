/* From a camera's frame to a network's input in one pass. It gives exactly what the steps make of frame_pixels. */
#ifndef STEPS_FRAMES_H
#define STEPS_FRAMES_H

#include "steps/image.h"

/* Checks the frame. Returns the shape of its picture without any data, for the steps that need only the size. */
Tensor frame_outline(Workspace *work, const onnxport_frame *frame);
/* The whole frame as uint8 [1, height, width, 3], in RGB. Each pixel takes the nearest chroma sample. */
Tensor frame_pixels(Workspace *work, const onnxport_frame *frame);

onnxport_placement frame_placement(Placement placement, Size input, int pad_value);
/* The values 0 to 255 in each channel, as [1, 1, 256, channels]. The steps that normalise and cast make it a table. */
Tensor frame_levels(Workspace *work, Order order);
/* Converts, resizes, pads, orders the channels, and looks each value up in `levels`. Pixels that stay uint8 and NHWC go
   into `rows`, where the runtime has offered some. */
Tensor frame_input(Workspace *work, const onnxport_frame *frame, onnxport_placement placement, Order order, Tensor levels,
                   Layout layout, InputRows rows);

#endif
