/* `found` has the `count` regions, and `answers` the second stage's result for each of them, in the same order. `rows`
   holds the same regions as float32 [count, columns]. */
struct model_result { size_t count; model_stage1_result found; const model_stage2_result *answers; onnxport_tensor rows; };

#include "answer.h"
#include "steps/loops.h"

static inline const char *stage2_class_name(int label) {
    return label >= 0 && label < STAGE2_CLASS_COUNT ? CLASS_NAMES[BUNDLE_CLASS_COUNT + label] : "";
}

static inline void print_stage2_class(int label, Print print) {
    if (*stage2_class_name(label)) print("  %s", stage2_class_name(label));
    else print("  #%d", label);
}

/* The stages' code goes here. */

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0];
    model_stage2_result *answers = work_take(work, count, sizeof *answers);
    for (size_t i = 0; i < count; i++) {
        Tensor answer = ANSWERS_ARE_JOINED ? rows_of_pass(work, results[1], i) : row_of(results[1], i);
        read_stage2(work, &answer, &answers[i]);
    }
    model_stage1_result found;
    read_stage1(work, results, &found);
    *result = (model_result){count, found, answers, {results[0].data, ONNXPORT_FLOAT32, 2, {count, results[0].shape[1]}}};
}

void print_region(Workspace *work, const model_result *result, size_t region, Print print) {
    size_t columns = result->rows.shape[1];
    Tensor row = tensor_of((float *)result->rows.data + region * columns, TYPE_FLOAT32, SHAPE(1, columns));
    model_stage1_result place;
    read_stage1(work, &row, &place);
    print_stage1(work, &place, print);
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    for (size_t i = 0; i < result->count; i++) {
        print_region(work, result, i, print);
        print_stage2(work, &result->answers[i], print);
    }
}
