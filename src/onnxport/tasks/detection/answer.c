/* Prints each box. A row is x1, y1, x2, y2, the score, the class and any landmarks. */
#include "answer.h"

void print_answer(Workspace *work, const Tensor *results) {
    Tensor boxes = results[0];
    (void)work;
    for (size_t i = 0; i < boxes.shape[0]; i++) {
        const float *box = (float *)boxes.data + i * boxes.shape[1];
        print_class(box[5]);
        printf(" %.2f: (%.0f, %.0f) to (%.0f, %.0f)\n", box[4], box[0], box[1], box[2], box[3]);
    }
}
