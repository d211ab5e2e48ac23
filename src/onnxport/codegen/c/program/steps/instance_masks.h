/* From detections whose extras are the weights of prototypes to a mask for each, in the picture. */
#ifndef STEPS_INSTANCE_MASKS_H
#define STEPS_INSTANCE_MASKS_H

#include "steps/boxes.h"

#define FIRST_SPAN 8

/* [count, height, width]. Quantised values stay as they are, until a mask needs them. */
Tensor step_take_prototypes(Workspace *work, Tensor output, Layout layout);
/* Rows of x1, y1, x2, y2, score, class, the picture's height and width, and then a span for each run of the mask's
   pixels: y, the first x, and the x after the last. Spans of zeros fill the rows up to one length.
   A box with an empty mask is dropped. `size` is that of the model's input. */
Tensor step_make_masks(Workspace *work, Tensor detections, Tensor prototypes, Placement placement, Size picture_size,
                       Size size);

#endif
