/* Boxes in a point cloud. A row is x, y, z of the centre, dx, dy, dz, heading, any velocity, score and class. */
#ifndef STEPS_ROTATED_BOXES_H
#define STEPS_ROTATED_BOXES_H

#include "tensor.h"

typedef enum { OVERLAP_IOU, OVERLAP_SQUARED_DISTANCE } Overlap;

/* `limits` are the lowest x, y and z, then the highest. An empty list admits all. */
bool within_limits(const float *box, Numbers limits);

/* Best first. A box is dropped for a better one of a class in its group. A count of 0 sets no limit. */
Tensor step_rotated_nms(Workspace *work, Tensor candidates, Table groups, Overlap by, Numbers thresholds,
                        size_t group_candidates, size_t group_boxes, size_t max_boxes, Numbers limits);

#endif
