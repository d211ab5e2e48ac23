/* From the maps of a LiDAR detector's head to candidate boxes. Only the cells that score are decoded. */
#ifndef STEPS_LIDAR_DECODERS_H
#define STEPS_LIDAR_DECODERS_H

#include "tensor.h"

/* Each map is [1, anchors * fields, y, x]. An anchor is x and y in the first cell, their steps from cell to cell, z,
   dx, dy, dz and heading. `max_candidates` is 0 for all. */
Tensor step_decode_anchors(Workspace *work, Tensor cls, Tensor box, Tensors direction, Table anchors,
                           double score_threshold, size_t max_candidates, bool every_class, bool sincos,
                           double direction_offset, double direction_limit);
/* For each head in turn: the offset, the height, the size, the sine and cosine, any velocity, and the heat map. */
Tensor step_decode_centres(Workspace *work, Tensors maps, Table labels, Numbers origin, Numbers cell_size,
                           bool log_sizes, double score_threshold, size_t max_candidates, Numbers limits);

#endif
