/* Boxes whose one extra is an angle. The box x1, y1, x2, y2 is turned about its centre, in radians from x towards y. */
#ifndef STEPS_ORIENTED_BOXES_H
#define STEPS_ORIENTED_BOXES_H

#include "steps/boxes.h"

/* Like step_non_max_suppression, but the overlap is the ProbIoU, and a box that is dropped still drops those below it. */
Tensor step_oriented_nms(Workspace *work, Tensor candidates, Tensor class_scores, double score_threshold,
                         double iou_threshold, size_t max_boxes, bool every_class, bool class_agnostic);
/* [K, 10]: x and y of four corners in the picture, clockwise from the top left, then the score and the class. */
Tensor step_restore_corners(Workspace *work, Tensor detections, Placement placement, Size picture_size);

#endif
