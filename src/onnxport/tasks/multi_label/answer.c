/* Prints every class whose sigmoid is above 0.5, which is where its logit is above 0. */
#include "answer.h"
#include "steps/scores.h"

void print_answer(Workspace *work, const Tensor *results) {
    Tensor logits = results[0];
    if (!tensor_count(logits)) return;
    size_t count = tensor_count(logits) / (logits.rank > 1 ? logits.shape[0] : 1), present = 0;
    Ranked *ranked = work_take(work, count, sizeof *ranked);
    for (size_t i = 0; i < count; i++)
        if (tensor_get(&logits, i) > 0) ranked[present++] = (Ranked){(float)tensor_get(&logits, i), i};
    sort_best_first(ranked, present);
    for (size_t i = 0; i < present; i++) {
        print_class((double)ranked[i].index);
        printf(" (%.4g)\n", sigmoid(ranked[i].score));
    }
    if (!present) puts("  no class above 0.5");
}
