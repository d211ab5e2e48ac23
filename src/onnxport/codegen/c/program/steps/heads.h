/* The tail of each detector family's graph, from its last convolutions on, for when it was cut off.

   These read int8 outputs as they are. The YOLO heads first compare the stored integers with `score_threshold`, and
   dequantise only the few cells that can pass it. Without `logits`, the graph has taken the sigmoid itself. */
#ifndef STEPS_HEADS_H
#define STEPS_HEADS_H

#include "tensor.h"

/* One channel of a map: int8 with its scale, or floats. */
typedef struct { const int8_t *codes; const float *values; float scale; int32_t zero_point; } Plane;
/* The outputs of one level, joined along the channels, for the first picture of a batch. */
typedef struct { const Plane *planes; size_t channels, height, width; } Level;
typedef struct { size_t count; const Level *at; } Levels;
#define LEVELS(...) LIST(Levels, Level, __VA_ARGS__)

Level step_join_channels(Workspace *work, Tensors maps);
/* [1, 4 + classes + extras, cells that can pass]. The extras stay as they are.
   `rounded` is empty, or has the bins, the strides and three rows of places that a quantised source had. */
Tensor step_yolov8_head(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                        size_t extras, double score_threshold);
/* The same, with extras that are keypoints of 2 or 3 `values`: x, y and the logit of a visibility. */
Tensor step_pose_head(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                      size_t extras, size_t values, double gain, double offset, double score_threshold);
/* The same, with one extra that is an angle. Each box is turned by it, about the middle of its cell. */
Tensor step_oriented_head(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                          size_t extras, bool angle_is_logit, double score_threshold);
/* [1, anchors that can pass, 5 + classes]. `anchors` has each level's widths and heights in turn. */
Tensor step_yolov5_head(Workspace *work, Levels levels, Numbers strides, Table anchors, bool logits,
                        double score_threshold);
/* [1, cells, 5 + classes], with zeros for the cells that cannot pass. */
Tensor step_yolox_head(Workspace *work, Levels levels, bool logits, double score_threshold);
void step_nanodet_head(Workspace *work, Levels levels, size_t classes, Tensor **results);
Tensor step_fastestdet_head(Workspace *work, Level level);
void step_yunet_head(Workspace *work, Levels levels, Tensor **results);
/* Steps and priors are x and y as shares of the input. */
void step_ssd_head(Workspace *work, Levels levels, Table steps, Table priors, Numbers variances, Tensor *scores,
                   Tensor *boxes);

#endif
