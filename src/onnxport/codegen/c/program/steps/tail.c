#include "steps/tail.h"

#include <string.h>

#include "steps/scores.h"

static Tensor float_copy(Workspace *work, Tensor value) {
    Tensor floats = tensor_as(work, value, TYPE_FLOAT32);
    if (floats.data == value.data)
        floats.data = memcpy(work_take(work, tensor_bytes(value), 1), value.data, tensor_bytes(value));
    return floats;
}

static void log_softmax_in_place(float *values, size_t count, size_t stride) {
    float highest = values[best_index(values, count, stride) * stride];
    double total = 0;
    for (size_t i = 0; i < count; i++) total += expf(values[i * stride] -= highest);
    for (size_t i = 0; i < count; i++) values[i * stride] -= logf((float)total);
}

Tensor step_softmax_along(Workspace *work, Tensor value, int axis, bool log) {
    Along along = tensor_along(work, value, axis);
    REQUIRE(work, along.length > 0);
    Tensor result = float_copy(work, value);
    for (size_t row = 0; row < along.outer * along.inner; row++) {
        float *values = (float *)result.data + row / along.inner * along.length * along.inner + row % along.inner;
        (log ? log_softmax_in_place : softmax_in_place)(values, along.length, along.inner);
    }
    return result;
}

Tensor step_logistic(Workspace *work, Tensor value) {
    Tensor result = float_copy(work, value);
    float *values = result.data;
    for (size_t i = 0, count = tensor_count(result); i < count; i++) values[i] = sigmoid(values[i]);
    return result;
}

Tensor step_index_of_max(Workspace *work, Tensor value, int axis, bool keepdims) {
    Along along = tensor_along(work, value, axis);
    REQUIRE(work, along.length > 0);
    const float *from = tensor_as(work, value, TYPE_FLOAT32).data;
    size_t shape[MAX_RANK];
    int rank = 0;
    for (int i = 0; i < value.rank; i++)
        if (i != along.axis || keepdims) shape[rank++] = i == along.axis ? 1 : value.shape[i];
    Tensor result = tensor_new(work, TYPE_INT64, rank, shape);
    int64_t *to = result.data;
    for (size_t outer = 0; outer < along.outer; outer++, from += along.length * along.inner)
        for (size_t i = 0; i < along.inner; i++) *to++ = (int64_t)best_index(from + i, along.length, along.inner);
    return result;
}

Tensor step_argmax(Workspace *work, Tensor logits, int axis) { return step_index_of_max(work, logits, axis, false); }

Tensor step_greater(Workspace *work, Tensor value, double threshold) {
    const float *from = tensor_as(work, value, TYPE_FLOAT32).data;
    Tensor result = tensor_new(work, TYPE_BOOL, value.rank, value.shape);
    uint8_t *to = result.data;
    for (size_t i = 0, count = tensor_count(value); i < count; i++) to[i] = from[i] > (float)threshold;
    return result;
}

Tensor step_above_threshold(Workspace *work, Tensor logits, double threshold, bool sigmoid) {
    REQUIRE(work, logits.rank == 4 && logits.shape[1] == 1);
    Tensor labels = step_greater(work, sigmoid ? step_logistic(work, logits) : logits, threshold);
    labels = tensor_of(labels.data, TYPE_BOOL, SHAPE(logits.shape[0], logits.shape[2], logits.shape[3]));
    return tensor_as(work, labels, TYPE_INT64);
}
