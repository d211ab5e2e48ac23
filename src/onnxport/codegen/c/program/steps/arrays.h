/* Steps on tensors of any meaning. */
#ifndef STEPS_ARRAYS_H
#define STEPS_ARRAYS_H

#include "tensor.h"

typedef enum { LAYOUT_NCHW, LAYOUT_NHWC } Layout;
typedef enum { GUARD_MAX, GUARD_ADD, GUARD_ADD_TO_SQUARE } Guard;

Tensor step_transpose(Workspace *work, Tensor value, Numbers axes);
Tensor step_to_layout(Workspace *work, Tensor value, Layout layout);
Tensor step_classes_first(Workspace *work, Tensor logits);
Tensor step_swap_map_axes(Workspace *work, Tensor value);
Tensor step_convert(Workspace *work, Tensor value, Type dtype);
Tensor step_reshape(Workspace *work, Tensor value, Numbers shape);
Tensor step_fill_batch(Workspace *work, Tensor value, size_t batch);
Size step_size_of(Workspace *work, Tensor value, Numbers axes);
/* `most` is 0 where there is no upper bound. */
Tensor step_require_size(Workspace *work, Tensor value, int axis, size_t least, size_t most);
Tensor step_l2_normalize(Workspace *work, Tensor value, int axis, double scale, double epsilon, Guard guard);

#endif
