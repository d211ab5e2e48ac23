/* What a for-each does beside its body: it takes rows, starts and carries the state, and stacks the results. */
#ifndef STEPS_LOOPS_H
#define STEPS_LOOPS_H

#include "tensor.h"

/* Fails unless all of the tables have a first axis of the same length. */
void require_rows(Workspace *work, Tensors tables);
/* It shares the table's data. */
Tensor row_of(Tensor table, size_t index);
/* Copies `row` to its place among `count` rows. `rows` starts with all fields zero. */
void append_row(Workspace *work, Tensor *rows, size_t count, size_t index, Tensor row);

Tensor step_zeros(Workspace *work, Numbers shape, Type dtype);
Tensor step_copy_of(Workspace *work, Tensor value);
/* `shape` and `dtype` are those of a row, for a for-each that had no pass. */
Tensor step_stack_rows(Workspace *work, Tensor rows, Numbers shape, Type dtype);

#endif
