#include "steps/loops.h"

#include <string.h>

void require_rows(Workspace *work, Tensors tables) {
    for (size_t i = 0; i < tables.count; i++)
        REQUIRE(work, tables.at[i].rank > 0 && tables.at[i].shape[0] == tables.at[0].shape[0]);
}

Tensor row_of(Tensor table, size_t index) {
    Tensor row = table;
    row.rank = table.rank - 1;
    memcpy(row.shape, table.shape + 1, (size_t)row.rank * sizeof *row.shape);
    row.data = (char *)table.data + index * tensor_bytes(row);
    return row;
}

static Tensor new_rows(Workspace *work, size_t count, Tensor row) {
    size_t shape[MAX_RANK] = {count};
    REQUIRE(work, row.rank < MAX_RANK);
    memcpy(shape + 1, row.shape, (size_t)row.rank * sizeof *shape);
    return tensor_new(work, row.type, row.rank + 1, shape);
}

/* Each pass may have its own scale, so the rows cannot stay quantised. */
static Tensor dequantized(Workspace *work, Tensor value) {
    return value.scale ? tensor_as(work, value, TYPE_FLOAT32) : value;
}

void append_row(Workspace *work, Tensor *rows, size_t count, size_t index, Tensor row) {
    row = dequantized(work, row);
    if (index == 0) *rows = new_rows(work, count, row);
    Tensor place = row_of(*rows, index);
    REQUIRE(work, row.type == place.type && row.rank == place.rank);
    REQUIRE(work, !memcmp(row.shape, place.shape, (size_t)row.rank * sizeof *row.shape));
    memcpy(place.data, row.data, tensor_bytes(row));
}

static Tensor without_data(Workspace *work, Numbers shape, Type dtype) {
    Tensor tensor = {.type = dtype, .rank = (int)shape.count};
    REQUIRE(work, shape.count <= MAX_RANK);
    for (size_t axis = 0; axis < shape.count; axis++) tensor.shape[axis] = (size_t)shape.at[axis];
    return tensor;
}

Tensor step_zeros(Workspace *work, Numbers shape, Type dtype) {
    Tensor result = without_data(work, shape, dtype);
    result.data = work_take_zeros(work, tensor_count(result), type_size(dtype));
    return result;
}

Tensor step_copy_of(Workspace *work, Tensor value) {
    if (value.scale) return dequantized(work, value);
    Tensor copy = tensor_new(work, value.type, value.rank, value.shape);
    memcpy(copy.data, value.data, tensor_bytes(value));
    return copy;
}

Tensor step_stack_rows(Workspace *work, Tensor rows, Numbers shape, Type dtype) {
    return rows.rank ? rows : new_rows(work, 0, without_data(work, shape, dtype));
}
