#include "steps/arrays.h"

#include <math.h>
#include <string.h>

Tensor step_transpose(Workspace *work, Tensor value, Numbers axes) {
    REQUIRE(work, value.rank > 0 && axes.count == (size_t)value.rank);
    Tensor result = value;
    size_t strides[MAX_RANK], position[MAX_RANK] = {0}, size = type_size(value.type), count = tensor_count(value);
    for (int axis = 0; axis < value.rank; axis++) {
        Along along = tensor_along(work, value, (int)axes.at[axis]);
        result.shape[axis] = along.length;
        strides[axis] = along.inner * size;
    }
    int last = value.rank - 1;
    char *to = result.data = work_take(work, count, size);
    for (size_t done = 0, length = result.shape[last]; done < count; done += length, to += length * size) {
        const char *from = value.data;
        for (int axis = 0; axis < last; axis++) from += position[axis] * strides[axis];
        if (size == 1) /* With a constant size, each copy is one instruction. */
            for (size_t i = 0; i < length; i++) to[i] = from[i * strides[last]];
        else if (size == 4)
            for (size_t i = 0; i < length; i++) memcpy(to + 4 * i, from + i * strides[last], 4);
        else
            for (size_t i = 0; i < length; i++) memcpy(to + size * i, from + i * strides[last], size);
        for (int axis = last - 1; axis >= 0 && ++position[axis] == result.shape[axis]; axis--) position[axis] = 0;
    }
    return result;
}

Tensor step_to_layout(Workspace *work, Tensor value, Layout layout) {
    return step_transpose(work, value, layout == LAYOUT_NCHW ? NUMBERS(0, 3, 1, 2) : NUMBERS(0, 2, 3, 1));
}

Tensor step_classes_first(Workspace *work, Tensor logits) { return step_to_layout(work, logits, LAYOUT_NCHW); }

Tensor step_swap_map_axes(Workspace *work, Tensor value) {
    REQUIRE(work, value.rank >= 2);
    double axes[MAX_RANK];
    for (int axis = 0; axis < value.rank; axis++) axes[axis] = axis;
    axes[value.rank - 2] = value.rank - 1;
    axes[value.rank - 1] = value.rank - 2;
    return step_transpose(work, value, (Numbers){(size_t)value.rank, axes});
}

Tensor step_convert(Workspace *work, Tensor value, Type dtype) { return tensor_as(work, value, dtype); }

Tensor step_reshape(Workspace *work, Tensor value, Numbers shape) {
    REQUIRE(work, shape.count <= MAX_RANK);
    Tensor result = value;
    result.rank = (int)shape.count;
    for (size_t axis = 0; axis < shape.count; axis++) result.shape[axis] = (size_t)fabs(shape.at[axis]);
    size_t known = tensor_count(result);
    for (size_t axis = 0; axis < shape.count; axis++)
        if (shape.at[axis] < 0 && known) result.shape[axis] = tensor_count(value) / known;
    REQUIRE(work, tensor_count(result) == tensor_count(value));
    return result;
}

Tensor step_fill_batch(Workspace *work, Tensor value, size_t batch) {
    if (value.shape[0] != 1) return value;
    Tensor result = value;
    size_t bytes = tensor_bytes(value);
    result.shape[0] = batch;
    result.data = work_take(work, batch, bytes);
    for (size_t i = 0; i < batch; i++) memcpy((char *)result.data + i * bytes, value.data, bytes);
    return result;
}

Size step_size_of(Workspace *work, Tensor value, Numbers axes) {
    size_t height = tensor_along(work, value, (int)axes.at[0]).length;
    return (Size){height, tensor_along(work, value, (int)axes.at[1]).length};
}

Tensor step_require_size(Workspace *work, Tensor value, int axis, size_t least, size_t most) {
    size_t size = tensor_along(work, value, axis).length;
    if (size < least || (most && size > most))
        work_fail(work, "Axis %d of the input is %zu, and must be at %s %zu. Resize the input.", axis, size,
                  size < least ? "least" : "most", size < least ? least : most);
    return value;
}

Tensor step_l2_normalize(Workspace *work, Tensor value, int axis, double scale, double epsilon, Guard guard) {
    Along along = tensor_along(work, value, axis);
    Tensor result = tensor_new(work, TYPE_FLOAT32, value.rank, value.shape);
    const float *from = tensor_as(work, value, TYPE_FLOAT32).data;
    float *to = result.data;
    for (size_t row = 0; row < along.outer * along.inner; row++) {
        size_t start = row / along.inner * along.length * along.inner + row % along.inner;
        size_t end = start + along.length * along.inner;
        double square = 0;
        for (size_t i = start; i < end; i += along.inner) square += (double)from[i] * from[i];
        double norm = sqrt(guard == GUARD_ADD_TO_SQUARE ? square + epsilon : square);
        if (guard == GUARD_ADD) norm += epsilon;
        if (guard == GUARD_MAX && norm < epsilon) norm = epsilon;
        for (size_t i = start; i < end; i += along.inner) to[i] = (float)(from[i] / norm * scale);
    }
    return result;
}
