/* From a picture of any size to its mask. Scores are [N, classes, H, W]. */
#ifndef STEPS_MASKS_H
#define STEPS_MASKS_H

#include "steps/image.h"

typedef enum { MAP_NCHW, MAP_NHWC, MAP_LABELS } Map;

Tensor step_resize_logits(Workspace *work, Tensor logits, Size size, bool align_corners);
Tensor step_resize_map(Workspace *work, Tensor value, size_t height, size_t width, bool align_corners);
/* To the size at which the model was tested. With `keep_ratio`, that is a bound on the two sides. */
Tensor step_rescale(Workspace *work, Tensor pixels, size_t height, size_t width, bool keep_ratio);
/* Scores at the picture's size, averaged where windows overlap. The last window ends at the edge. */
Tensor step_slide(Workspace *work, Tensor pixels, Infer infer, Size window, Size stride, Numbers fill,
                  bool align_corners);
Tensor step_infer_once(Tensor pixels, Infer infer);
Size step_fixed_size(size_t height, size_t width);
/* For the first picture of a batch. A model that gives labels casts a vote with each. */
Tensor step_as_scores(Workspace *work, Tensor answer, Map kind);
/* An int32 label for each pixel. `placement` is all zeros without a letterbox, and `threshold` is NAN for argmax. */
Tensor step_to_mask(Workspace *work, Tensor scores, Size input_size, Size picture_size, Placement placement,
                    bool align_corners, double threshold);

#endif
