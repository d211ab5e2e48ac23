/* Prints the words. */
#include "answer.h"

void print_answer(Workspace *work, const Tensor *results) {
    (void)work;
    printf("  %.*s\n", (int)tensor_count(results[0]), (const char *)results[0].data);
}
