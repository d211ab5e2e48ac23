/* Prints each box. A row is x, y, z, dx, dy, dz, the heading, any velocity, the score and the class. */
#include "answer.h"

void print_answer(Workspace *work, const Tensor *results) {
    Tensor boxes = results[0];
    size_t width = boxes.shape[1];
    (void)work;
    for (size_t i = 0; i < boxes.shape[0]; i++) {
        const float *box = (float *)boxes.data + i * width;
        print_class(box[width - 1]);
        printf(" %.2f: at (%.1f, %.1f, %.1f), %.1f x %.1f x %.1f m, heading %.2f\n", box[width - 2], box[0], box[1],
               box[2], box[3], box[4], box[5], box[6]);
    }
}
