/* Prints the shape and the first values of each result. */
#include "answer.h"

#define SHOWN 5

static void print_values(const char *name, Tensor values) {
    printf("  %s: [", name);
    for (int axis = 0; axis < values.rank; axis++) printf("%s%zu", axis ? ", " : "", values.shape[axis]);
    printf("] =");
    for (size_t i = 0; i < tensor_count(values) && i < SHOWN; i++) printf(" %.4g", tensor_get(&values, i));
    puts(tensor_count(values) > SHOWN ? " ..." : "");
}

void print_answer(Workspace *work, const Tensor *results) {
    (void)work;
    for (size_t i = 0; i < RESULT_COUNT; i++) print_values(RESULT_NAMES[i], results[i]);
}
