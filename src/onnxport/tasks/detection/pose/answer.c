/* In the pixels of the picture that was given. `visibility` is from 0 to 1. */
typedef struct { float x, y, visibility; } model_keypoint;
typedef struct { float x1, y1, x2, y2, score; int label; const char *name; const model_keypoint *keypoints; } model_box;

/* Best first. Each box has `keypoint_count` keypoints. */
struct model_result { size_t count; const model_box *boxes; size_t keypoint_count; };

#include "answer.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0], width = results[0].shape[1], points = (width - 6) / 3;
    const float *row = results[0].data;
    model_box *boxes = work_take(work, count, sizeof *boxes);
    model_keypoint *keypoint = work_take(work, count * points, sizeof *keypoint);
    for (size_t i = 0; i < count; i++, row += width) {
        int label = label_of(row[5]);
        boxes[i] = (model_box){row[0], row[1], row[2], row[3], row[4], label, model_class_name(label), keypoint};
        for (size_t k = 6; k < width; k += 3) *keypoint++ = (model_keypoint){row[k], row[k + 1], row[k + 2]};
    }
    *result = (model_result){count, boxes, points};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_box *box = result->boxes; box < result->boxes + result->count; box++) {
        size_t visible = 0;
        for (size_t k = 0; k < result->keypoint_count; k++) visible += box->keypoints[k].visibility >= 0.5f;
        print_class(box->label, print);
        print(" %.2f: (%.0f, %.0f) to (%.0f, %.0f)", box->score, box->x1, box->y1, box->x2, box->y2);
        print(", %zu of %zu keypoints visible\n", visible, result->keypoint_count);
    }
}
