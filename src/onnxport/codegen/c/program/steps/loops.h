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
/* Adds the rows of one pass's table to `joined`, as float32 after a column for `index`. It starts with all fields zero. */
void append_table(Workspace *work, Tensor *joined, size_t index, Tensor table);
/* The table that one pass has added. */
Tensor rows_of_pass(Workspace *work, Tensor joined, size_t index);
/* Gives back the memory that was taken since `work->used` was `mark`, unless one of `kept` lies in it. */
void end_pass(Workspace *work, size_t mark, Tensors kept);

Tensor step_zeros(Workspace *work, Numbers shape, Type dtype);
Tensor step_copy_of(Workspace *work, Tensor value);
/* It writes into `state`, whose memory outlives the pass. */
Tensor step_carry_state(Workspace *work, Tensor state, Tensor output);
/* `shape` and `dtype` are those of a row, for a for-each that had no pass. */
Tensor step_stack_rows(Workspace *work, Tensor rows, Numbers shape, Type dtype);
Tensor step_join_rows(Workspace *work, Tensor rows, size_t columns);

#endif
