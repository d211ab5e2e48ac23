/* The score is as the model gives it. It is NAN where the model gives only the best class. */
typedef struct { int label; float score; const char *name; } model_class;

/* Every class, best first. */
struct model_result { size_t count; const model_class *classes; };

#include "answer.h"
#include "steps/scores.h"

#define SHOWN 5

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    Tensor scores = results[0];
    if (!tensor_count(scores)) {
        *result = (model_result){0, NULL};
        return;
    }
    bool is_label = !scores.scale && scores.type > TYPE_FLOAT64; /* The graph has taken the argmax. */
    size_t count = is_label ? 1 : tensor_count(scores) / (scores.rank > 1 ? scores.shape[0] : 1);
    Ranked *ranked = work_take(work, count, sizeof *ranked);
    model_class *classes = work_take(work, count, sizeof *classes);
    for (size_t i = 0; i < count; i++) ranked[i] = (Ranked){(float)tensor_get(&scores, i), i};
    sort_best_first(ranked, count);
    for (size_t i = 0; i < count; i++) {
        int label = is_label ? label_of(ranked[i].score) : (int)ranked[i].index;
        classes[i] = (model_class){label, is_label ? NAN : ranked[i].score, model_class_name(label)};
    }
    *result = (model_result){count, classes};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (size_t i = 0; i < result->count && i < SHOWN; i++) {
        print_class(result->classes[i].label, print);
        if (result->count == 1 && isnan(result->classes[i].score)) print("\n");
        else print(" (%.4g)\n", result->classes[i].score);
    }
}
