/* Prints the share of the pixels that each class has, from the largest. */
#include "answer.h"
#include "steps/scores.h"

void print_answer(Workspace *work, const Tensor *results) {
    Tensor mask = results[0];
    size_t count = tensor_count(mask), classes = 0;
    for (size_t i = 0; i < count; i++)
        if (tensor_get(&mask, i) >= (double)classes) classes = (size_t)tensor_get(&mask, i) + 1;
    size_t *pixels = work_take_zeros(work, classes, sizeof *pixels);
    Ranked *ranked = work_take(work, classes, sizeof *ranked);
    for (size_t i = 0; i < count; i++)
        if (tensor_get(&mask, i) >= 0) pixels[(size_t)tensor_get(&mask, i)]++;
    for (size_t i = 0; i < classes; i++) ranked[i] = (Ranked){(float)pixels[i], i};
    sort_best_first(ranked, classes);
    for (size_t i = 0; i < classes && ranked[i].score > 0; i++) {
        print_class((double)ranked[i].index);
        printf(" %.1f%%\n", 100.0 * ranked[i].score / (double)count);
    }
}
