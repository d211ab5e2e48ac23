/* Operators from the end of a graph, and the steps from scores to labels. */
#ifndef STEPS_TAIL_H
#define STEPS_TAIL_H

#include "tensor.h"

Tensor step_softmax_along(Workspace *work, Tensor value, int axis, bool log);
Tensor step_logistic(Workspace *work, Tensor value);
Tensor step_index_of_max(Workspace *work, Tensor value, int axis, bool keepdims);
Tensor step_argmax(Workspace *work, Tensor logits, int axis);
Tensor step_greater(Workspace *work, Tensor value, double threshold);
/* From [N, 1, H, W] to [N, H, W]. */
Tensor step_above_threshold(Workspace *work, Tensor logits, double threshold, bool sigmoid);

#endif
