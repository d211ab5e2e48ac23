/* The centre and the size in metres, and the heading in radians. `velocity` is vx and vy, or NULL. */
typedef struct { float x, y, z, dx, dy, dz, heading, score; int label; const char *name; const float *velocity; } model_box;

/* Best first. */
struct model_result { size_t count; const model_box *boxes; };

#include "answer.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0], width = results[0].shape[1];
    const float *row = results[0].data; /* The seven numbers of the box, any velocity, the score and the class. */
    model_box *boxes = work_take(work, count, sizeof *boxes);
    for (size_t i = 0; i < count; i++, row += width) {
        int label = label_of(row[width - 1]);
        boxes[i] = (model_box){row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[width - 2],
                               label, model_class_name(label), width >= 11 ? row + 7 : NULL};
    }
    *result = (model_result){count, boxes};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_box *box = result->boxes; box < result->boxes + result->count; box++) {
        print_class(box->label, print);
        print(" %.2f: at (%.1f, %.1f, %.1f), %.1f x %.1f x %.1f m, heading %.2f\n", box->score, box->x, box->y, box->z,
              box->dx, box->dy, box->dz, box->heading);
    }
}
