typedef struct { int label; float score; const char *name; } model_class;

/* Every class with its probability, best first. The first `present` of them are above 0.5. */
struct model_result { size_t count, present; const model_class *classes; };

#include "answer.h"
#include "steps/scores.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    Tensor logits = results[0];
    size_t count = tensor_count(logits), present = 0;
    if (count && logits.rank > 1) count /= logits.shape[0];
    Ranked *ranked = work_take(work, count, sizeof *ranked);
    model_class *classes = work_take(work, count, sizeof *classes);
    for (size_t i = 0; i < count; i++) /* A NAN would spoil the order, so it counts as the lowest. */
        ranked[i] = (Ranked){(float)fmax(tensor_get(&logits, i), -INFINITY), i};
    sort_best_first(ranked, count);
    for (size_t i = 0; i < count; i++) {
        int label = (int)ranked[i].index;
        classes[i] = (model_class){label, sigmoid(ranked[i].score), model_class_name(label)};
        present += ranked[i].score > 0;
    }
    *result = (model_result){count, present, classes};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (size_t i = 0; i < result->present; i++) {
        print_class(result->classes[i].label, print);
        print(" (%.4g)\n", result->classes[i].score);
    }
    if (result->count && !result->present) print("  no class above 0.5\n");
}
