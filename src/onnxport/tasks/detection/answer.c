/* In the pixels of the picture that was given. `landmarks` has x and y for each point. */
typedef struct { float x1, y1, x2, y2, score; int label; const char *name; const float *landmarks; } model_box;

/* Best first. Each box has `landmark_count` points, which is 0 for most detectors. */
struct model_result { size_t count; const model_box *boxes; size_t landmark_count; };

#include "answer.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0], width = results[0].shape[1];
    const float *row = results[0].data;
    model_box *boxes = work_take(work, count, sizeof *boxes);
    for (size_t i = 0; i < count; i++, row += width) {
        int label = label_of(row[5]);
        const float *landmarks = width > 6 ? row + 6 : NULL;
        boxes[i] = (model_box){row[0], row[1], row[2], row[3], row[4], label, model_class_name(label), landmarks};
    }
    *result = (model_result){count, boxes, (width - 6) / 2};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_box *box = result->boxes; box < result->boxes + result->count; box++) {
        print_class(box->label, print);
        print(" %.2f: (%.0f, %.0f) to (%.0f, %.0f)\n", box->score, box->x1, box->y1, box->x2, box->y2);
    }
}
