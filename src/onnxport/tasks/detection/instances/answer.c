/* A run of a mask's pixels in row `y`, from `x1` to before `x2`. */
typedef struct { int y, x1, x2; } model_span;
/* In the pixels of the picture that was given. The mask is `span_count` spans from the top down, with `area` pixels. */
typedef struct {
    float x1, y1, x2, y2, score;
    int label;
    const char *name;
    const model_span *spans;
    size_t span_count, area;
} model_box;

/* Best first. */
struct model_result { size_t count; const model_box *boxes; };

#include "answer.h"
#include "steps/instance_masks.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0], width = results[0].shape[1];
    const float *row = results[0].data;
    model_box *boxes = work_take(work, count, sizeof *boxes);
    for (size_t i = 0; i < count; i++, row += width) {
        const float *from = row + FIRST_SPAN;
        size_t own = 0, area = 0;
        while (FIRST_SPAN + 3 * own < width && from[3 * own + 2] > 0) own++;
        model_span *spans = work_take(work, own, sizeof *spans);
        for (size_t k = 0; k < own; k++, from += 3) {
            spans[k] = (model_span){(int)from[0], (int)from[1], (int)from[2]};
            area += (size_t)(spans[k].x2 - spans[k].x1);
        }
        int label = label_of(row[5]);
        boxes[i] = (model_box){row[0], row[1], row[2], row[3], row[4], label, model_class_name(label), spans, own, area};
    }
    *result = (model_result){count, boxes};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_box *box = result->boxes; box < result->boxes + result->count; box++) {
        print_class(box->label, print);
        print(" %.2f: (%.0f, %.0f) to (%.0f, %.0f)", box->score, box->x1, box->y1, box->x2, box->y2);
        print(", a mask of %zu pixels\n", box->area);
    }
}
