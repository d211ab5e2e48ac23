/* Prints the five classes with the highest scores. */
#include "answer.h"
#include "steps/scores.h"

#define SHOWN 5

void print_answer(Workspace *work, const Tensor *results) {
    Tensor scores = results[0];
    if (!tensor_count(scores)) return;
    if (!scores.scale && scores.type > TYPE_FLOAT64) { /* The graph has taken the argmax. */
        print_class(tensor_get(&scores, 0));
        puts("");
        return;
    }
    size_t count = tensor_count(scores) / (scores.rank > 1 ? scores.shape[0] : 1);
    Ranked *ranked = work_take(work, count, sizeof *ranked);
    for (size_t i = 0; i < count; i++) ranked[i] = (Ranked){(float)tensor_get(&scores, i), i};
    sort_best_first(ranked, count);
    for (size_t i = 0; i < count && i < SHOWN; i++) {
        print_class((double)ranked[i].index);
        printf(" (%.4g)\n", ranked[i].score);
    }
}
