#include "tensor.h"

#include <math.h>

size_t type_size(Type type) {
    switch (type) {
    case TYPE_FLOAT64: case TYPE_INT64: return 8;
    case TYPE_FLOAT32: case TYPE_INT32: return 4;
    case TYPE_FLOAT16: case TYPE_INT16: case TYPE_UINT16: return 2;
    default: return 1;
    }
}

size_t tensor_count(Tensor tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor.rank; axis++) count *= tensor.shape[axis];
    return count;
}

size_t tensor_bytes(Tensor tensor) { return tensor_count(tensor) * type_size(tensor.type); }

Tensor tensor_of(void *data, Type type, int rank, const size_t *shape) {
    Tensor tensor = {.data = data, .type = type, .rank = rank};
    for (int axis = 0; axis < rank; axis++) tensor.shape[axis] = shape[axis];
    return tensor;
}

Tensor tensor_new(Workspace *work, Type type, int rank, const size_t *shape) {
    double count = 1;
    REQUIRE(work, rank <= MAX_RANK);
    for (int axis = 0; axis < rank; axis++) count *= (double)shape[axis];
    if (count > (double)(SIZE_MAX / 16)) work_fail(work, "A tensor is too large for this processor.");
    Tensor tensor = tensor_of(NULL, type, rank, shape);
    tensor.data = work_take(work, tensor_count(tensor), type_size(type));
    return tensor;
}

static double from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                : exponent == 0  ? ldexp(fraction, -24)
                                 : ldexp(fraction + 1024, exponent - 25);
    return bits >> 15 ? -size : size;
}

static uint16_t to_half(double value) {
    int sign = signbit(value) ? 0x8000 : 0, exponent = -13;
    double size = fabs(value);
    if (isnan(value)) return 0x7e00;
    if (size >= 65520) return (uint16_t)(sign | 0x7c00);
    if (size >= 0x1p-14) frexp(size, &exponent);
    /* A fraction that rounds up to 2048 carries into the exponent, as it must. */
    return (uint16_t)(sign | (((exponent + 13) << 10) + (int)rint(ldexp(size, 11 - exponent))));
}

double tensor_get(const Tensor *tensor, size_t index) {
    double value;
    switch (tensor->type) {
    case TYPE_FLOAT32: return ((const float *)tensor->data)[index];
    case TYPE_FLOAT16: return from_half(((const uint16_t *)tensor->data)[index]);
    case TYPE_FLOAT64: return ((const double *)tensor->data)[index];
    case TYPE_INT8: value = ((const int8_t *)tensor->data)[index]; break;
    case TYPE_INT16: value = ((const int16_t *)tensor->data)[index]; break;
    case TYPE_UINT16: value = ((const uint16_t *)tensor->data)[index]; break;
    case TYPE_INT32: value = ((const int32_t *)tensor->data)[index]; break;
    case TYPE_INT64: value = (double)((const int64_t *)tensor->data)[index]; break;
    default: value = ((const uint8_t *)tensor->data)[index]; break;
    }
    return tensor->scale ? (float)(value - tensor->zero_point) * tensor->scale : value;
}

static double within(double value, double low, double high) { return fmin(fmax(value, low), high); }

void tensor_set(Tensor *tensor, size_t index, double value) {
    void *data = tensor->data;
    if (tensor->scale) value = rint(value / tensor->scale) + tensor->zero_point;
    switch (tensor->type) {
    case TYPE_FLOAT32: ((float *)data)[index] = (float)value; break;
    case TYPE_FLOAT16: ((uint16_t *)data)[index] = to_half(value); break;
    case TYPE_FLOAT64: ((double *)data)[index] = value; break;
    case TYPE_INT8: ((int8_t *)data)[index] = (int8_t)within(value, INT8_MIN, INT8_MAX); break;
    case TYPE_UINT8: ((uint8_t *)data)[index] = (uint8_t)within(value, 0, UINT8_MAX); break;
    case TYPE_INT16: ((int16_t *)data)[index] = (int16_t)within(value, INT16_MIN, INT16_MAX); break;
    case TYPE_UINT16: ((uint16_t *)data)[index] = (uint16_t)within(value, 0, UINT16_MAX); break;
    case TYPE_INT32: ((int32_t *)data)[index] = (int32_t)within(value, INT32_MIN, INT32_MAX); break;
    case TYPE_INT64: ((int64_t *)data)[index] = (int64_t)within(value, -0x1p63, 0x1p63 - 1024); break;
    case TYPE_BOOL: ((uint8_t *)data)[index] = value != 0; break;
    }
}

Tensor tensor_as(Workspace *work, Tensor tensor, Type type) {
    if (tensor.type == type && !tensor.scale) return tensor;
    Tensor result = tensor_new(work, type, tensor.rank, tensor.shape);
    size_t count = tensor_count(tensor);
    if (type == TYPE_FLOAT32 && type_size(tensor.type) == 1) { /* Pixels, and the outputs of an NPU. */
        float table[256], *to = result.data;
        const uint8_t *from = tensor.data;
        uint8_t codes[256];
        for (size_t code = 0; code < 256; code++) codes[code] = (uint8_t)code;
        tensor.data = codes;
        for (size_t code = 0; code < 256; code++) table[code] = (float)tensor_get(&tensor, code);
        for (size_t i = 0; i < count; i++) to[i] = table[from[i]];
    } else {
        for (size_t i = 0; i < count; i++) tensor_set(&result, i, tensor_get(&tensor, i));
    }
    return result;
}

Along tensor_along(Workspace *work, Tensor tensor, int axis) {
    REQUIRE(work, -tensor.rank <= axis && axis < tensor.rank);
    Along along = {axis < 0 ? axis + tensor.rank : axis, 1, 0, 1};
    along.length = tensor.shape[along.axis];
    for (int i = 0; i < along.axis; i++) along.outer *= tensor.shape[i];
    for (int i = along.axis + 1; i < tensor.rank; i++) along.inner *= tensor.shape[i];
    return along;
}
