/* A class for each pixel of the picture that was given, row by row. */
struct model_result { size_t width, height; const int32_t *labels; };

#include "answer.h"
#include "steps/scores.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    Tensor mask = results[0];
    REQUIRE(work, mask.rank == 2 && mask.type == TYPE_INT32);
    *result = (model_result){mask.shape[1], mask.shape[0], mask.data};
}

/* The share of the pixels that each class has, from the largest. */
void print_answer(Workspace *work, const model_result *result, Print print) {
    size_t count = result->width * result->height, classes = 0;
    for (size_t i = 0; i < count; i++)
        if ((size_t)result->labels[i] >= classes) classes = (size_t)result->labels[i] + 1;
    size_t *pixels = work_take_zeros(work, classes, sizeof *pixels);
    Ranked *ranked = work_take(work, classes, sizeof *ranked);
    for (size_t i = 0; i < count; i++) pixels[result->labels[i]]++;
    for (size_t i = 0; i < classes; i++) ranked[i] = (Ranked){(float)pixels[i], i};
    sort_best_first(ranked, classes);
    for (size_t i = 0; i < classes && ranked[i].score > 0; i++) {
        print_class((int)ranked[i].index, print);
        print(" %.1f%%\n", 100.0 * ranked[i].score / (double)count);
    }
}
