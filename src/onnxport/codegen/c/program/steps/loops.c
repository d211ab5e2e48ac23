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

/* The rows that a joined table has room for. It doubles, so few passes take new memory. */
static size_t room_for(size_t rows) {
    size_t room = 256;
    while (room < rows) room *= 2;
    return room;
}

void append_table(Workspace *work, Tensor *joined, size_t index, Tensor table) {
    REQUIRE(work, table.rank == 2 && (!joined->rank || joined->shape[1] == 1 + table.shape[1]));
    size_t before = joined->shape[0], count = before + table.shape[0], columns = table.shape[1];
    float *data = joined->data;
    if (!joined->rank || count > room_for(before)) {
        data = work_take(work, room_for(count), (1 + columns) * sizeof *data);
        if (before) memcpy(data, joined->data, tensor_bytes(*joined));
    }
    *joined = tensor_of(data, TYPE_FLOAT32, SHAPE(count, 1 + columns));
    data += before * (1 + columns);
    for (size_t row = 0; row < table.shape[0]; row++) {
        *data++ = (float)index;
        for (size_t column = 0; column < columns; column++) *data++ = (float)tensor_get(&table, row * columns + column);
    }
}

Tensor rows_of_pass(Workspace *work, Tensor joined, size_t index) {
    const float *data = joined.data;
    size_t width = joined.shape[1], first = 0, count = 0;
    while (first < joined.shape[0] && data[first * width] < (float)index) first++;
    while (first + count < joined.shape[0] && data[(first + count) * width] == (float)index) count++;
    Tensor table = tensor_new(work, TYPE_FLOAT32, SHAPE(count, width - 1));
    for (size_t row = 0; row < count; row++)
        memcpy(row_of(table, row).data, data + (first + row) * width + 1, (width - 1) * sizeof *data);
    return table;
}

void end_pass(Workspace *work, size_t mark, Tensors kept) {
    for (size_t taken = mark; taken < work->used; taken++)
        for (size_t i = 0; i < kept.count; i++)
            if (kept.at[i].data == work->buffers[taken].data) return;
    work->used = mark;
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

Tensor step_carry_state(Workspace *work, Tensor state, Tensor output) {
    REQUIRE(work, tensor_count(output) == tensor_count(state));
    memmove(state.data, tensor_as(work, output, state.type).data, tensor_bytes(state));
    return state;
}

Tensor step_stack_rows(Workspace *work, Tensor rows, Numbers shape, Type dtype) {
    return rows.rank ? rows : new_rows(work, 0, without_data(work, shape, dtype));
}

Tensor step_join_rows(Workspace *work, Tensor rows, size_t columns) {
    return rows.rank ? rows : tensor_new(work, TYPE_FLOAT32, SHAPE(0, 1 + columns));
}
