/* x and y of each corner in the pixels of the picture that was given, clockwise from the top left. */
typedef struct { float corners[4][2], score; int label; const char *name; } model_box;

/* Best first. */
struct model_result { size_t count; const model_box *boxes; };

#include "answer.h"

#include <string.h>

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0];
    const float *row = results[0].data;
    model_box *boxes = work_take(work, count, sizeof *boxes);
    for (size_t i = 0; i < count; i++, row += results[0].shape[1]) {
        int label = label_of(row[9]);
        boxes[i] = (model_box){.score = row[8], .label = label, .name = model_class_name(label)};
        memcpy(boxes[i].corners, row, sizeof boxes[i].corners);
    }
    *result = (model_result){count, boxes};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_box *box = result->boxes; box < result->boxes + result->count; box++) {
        print_class(box->label, print);
        print(" %.2f:", box->score);
        for (int i = 0; i < 4; i++) print(" (%.0f, %.0f)", box->corners[i][0], box->corners[i][1]);
        print("\n");
    }
}
