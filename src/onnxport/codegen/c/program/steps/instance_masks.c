#include "steps/instance_masks.h"

#include <math.h>
#include <string.h>

/* A row or a column of the picture, between two of the prototypes' cells. */
typedef struct { size_t below, above; double share; } Place;
/* The pixels of one box, and its mask's logits on the cells under it. */
typedef struct { size_t left, top, right, bottom, first_x, first_y, width; const double *logits; } Patch;

Tensor step_take_prototypes(Workspace *work, Tensor output, Layout layout) {
    REQUIRE(work, output.rank == 4 && tensor_count(output) > 0);
    output.shape[0] = 1;
    if (layout == LAYOUT_NHWC) output = step_to_layout(work, output, LAYOUT_NCHW);
    if (output.type != TYPE_INT8 || !(output.scale > 0)) output = tensor_as(work, output, TYPE_FLOAT32);
    output.rank = 3;
    memmove(output.shape, output.shape + 1, 3 * sizeof *output.shape);
    return output;
}

/* For one axis. The picture has `length` pixels, which lie on `resized` of the input's `side`, from `start` on. */
static const Place *places_of(Workspace *work, size_t length, long start, size_t resized, size_t side, size_t cells) {
    Place *places = work_take(work, length, sizeof *places);
    for (size_t i = 0; i < length; i++) {
        double in_input = ((double)i + 0.5) * (double)resized / (double)length + (double)start;
        double place = fmin(fmax(in_input * (double)cells / (double)side - 0.5, 0), (double)cells - 1);
        size_t below = (size_t)place;
        places[i] = (Place){below, below + 1 < cells ? below + 1 : below, place - (double)below};
    }
    return places;
}

/* Doubles make every CPU give the same pixels. */
static void add_weighted(double *restrict sums, const Tensor *prototypes, size_t first, size_t count, double weight) {
    if (prototypes->type == TYPE_INT8) {
        const int8_t *codes = (const int8_t *)prototypes->data + first;
        for (size_t i = 0; i < count; i++) sums[i] += weight * ((float)(codes[i] - prototypes->zero_point) * prototypes->scale);
    } else {
        const float *values = (const float *)prototypes->data + first;
        for (size_t i = 0; i < count; i++) sums[i] += weight * values[i];
    }
}

static Patch patch_of(Workspace *work, const float *box, const float *weights, const Tensor *prototypes, const Place *ys,
                      const Place *xs) {
    size_t left = (size_t)ceilf(box[0]), top = (size_t)ceilf(box[1]), right = (size_t)ceilf(box[2]), bottom = (size_t)ceilf(box[3]);
    if (right <= left || bottom <= top) return (Patch){0};
    size_t first_x = xs[left].below, width = xs[right - 1].above + 1 - first_x;
    size_t first_y = ys[top].below, height = ys[bottom - 1].above + 1 - first_y;
    double *logits = work_take_zeros(work, height, width * sizeof *logits);
    for (size_t y = 0; y < height; y++)
        for (size_t k = 0; k < prototypes->shape[0]; k++) {
            size_t first = (k * prototypes->shape[1] + first_y + y) * prototypes->shape[2] + first_x;
            add_weighted(logits + y * width, prototypes, first, width, weights[k]);
        }
    return (Patch){left, top, right, bottom, first_x, first_y, width, logits};
}

static double between(double below, double above, double share) { return below * (1 - share) + above * share; }

/* Returns how many spans the mask has, and writes them unless `spans` is NULL. `line` has room for a row of cells. */
static size_t find_spans(const Patch *patch, const Place *ys, const Place *xs, double *line, float *spans) {
    size_t count = 0;
    for (size_t y = patch->top; y < patch->bottom; y++) {
        const double *below = patch->logits + (ys[y].below - patch->first_y) * patch->width;
        const double *above = patch->logits + (ys[y].above - patch->first_y) * patch->width;
        for (size_t i = 0; i < patch->width; i++) line[patch->first_x + i] = between(below[i], above[i], ys[y].share);
        for (size_t x = patch->left; x < patch->right; x++) {
            size_t start = x;
            while (x < patch->right && between(line[xs[x].below], line[xs[x].above], xs[x].share) > 0) x++;
            if (x > start && spans) memcpy(spans + 3 * count, (float[]){(float)y, (float)start, (float)x}, 3 * sizeof *spans);
            count += x > start;
        }
    }
    return count;
}

Tensor step_make_masks(Workspace *work, Tensor detections, Tensor prototypes, Placement placement, Size picture_size,
                       Size size) {
    REQUIRE(work, prototypes.rank == 3 && detections.shape[1] == 6 + prototypes.shape[0]);
    size_t count = detections.shape[0], fields = detections.shape[1], most = 0, kept = 0;
    const Place *ys = places_of(work, picture_size.height, placement.top, placement.height, size.height, prototypes.shape[1]);
    const Place *xs = places_of(work, picture_size.width, placement.left, placement.width, size.width, prototypes.shape[2]);
    double *line = work_take(work, prototypes.shape[2], sizeof *line);
    float *starts = work_take(work, count, FIRST_SPAN * sizeof *starts);
    Patch *patches = work_take(work, count, sizeof *patches);
    for (size_t i = 0; i < count; i++) {
        const float *row = (const float *)detections.data + i * fields;
        float *start = starts + kept * FIRST_SPAN;
        for (size_t k = 0; k < 6; k++) start[k] = k < 4 ? within_picture(row[k], k % 2, placement, picture_size) : row[k];
        start[6] = (float)picture_size.height;
        start[7] = (float)picture_size.width;
        patches[kept] = patch_of(work, start, row + 6, &prototypes, ys, xs);
        size_t spans = find_spans(patches + kept, ys, xs, line, NULL);
        kept += spans > 0;
        if (spans > most) most = spans;
    }
    size_t width = FIRST_SPAN + 3 * most;
    float *rows = work_take_zeros(work, kept, width * sizeof *rows);
    for (size_t i = 0; i < kept; i++) {
        memcpy(rows + i * width, starts + i * FIRST_SPAN, FIRST_SPAN * sizeof *rows);
        find_spans(patches + i, ys, xs, line, rows + i * width + FIRST_SPAN);
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(kept, width));
}
