/* UTF-8, with a zero after its `length` bytes. */
struct model_result { const char *text; size_t length; };

#include "answer.h"

#include <string.h>

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t length = tensor_bytes(results[0]);
    *result = (model_result){memcpy(work_take_zeros(work, length + 1, 1), results[0].data, length), length};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    print("  %s\n", result->text);
}
