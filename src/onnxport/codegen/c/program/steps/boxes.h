/* From a detector's candidates to its detections: [K, 6] as x1, y1, x2, y2, score and class, then any extras. */
#ifndef STEPS_BOXES_H
#define STEPS_BOXES_H

#include "steps/image.h"

#define MOST_CANDIDATES 30000

/* An x (`axis` 0) or a y (1), from the pixels of the model's input to those of the picture. */
double to_picture(double place, size_t axis, Placement placement, Size picture_size);
/* The same, for a place that ends at the picture's edges. */
float within_picture(double place, size_t axis, Placement placement, Size picture_size);

/* Best first. A box is dropped if it overlaps a better one of its class, or of any class with `class_agnostic`.
   None is dropped if `iou_threshold` is NAN. A candidate counts with its best class, or with `every_class`. */
Tensor step_non_max_suppression(Workspace *work, Tensor candidates, Tensor class_scores, double score_threshold,
                                double iou_threshold, size_t max_boxes, bool every_class, bool class_agnostic);
/* From the pixels of the model's input to those of the picture, in place. Boxes end at its edges. */
Tensor step_restore_boxes(Tensor detections, Placement placement, Size picture_size);
/* The same for extras that are keypoints of 2 or 3 `values`. Each gets x, y and a visibility. */
Tensor step_restore_keypoints(Workspace *work, Tensor detections, Placement placement, Size picture_size, size_t values);

#endif
