#include "steps/oriented_boxes.h"

#include <math.h>
#include <string.h>

#define WIDTH 7
#define QUARTER_TURN 1.57079632679489661923

/* A box's centre, and the covariance of its area. */
typedef struct { double x, y, xx, yy, xy; float label; } Gaussian;

static Gaussian gaussian_of(const float *row) {
    double width = (double)row[2] - row[0], height = (double)row[3] - row[1], c = cos(row[6]), s = sin(row[6]);
    double along = width * width / 12, across = height * height / 12;
    double xx = along * c * c + across * s * s, yy = along * s * s + across * c * c;
    return (Gaussian){((double)row[0] + row[2]) / 2, ((double)row[1] + row[3]) / 2, xx, yy, (along - across) * c * s, row[5]};
}

static double determinant(const Gaussian *shape) { return fmax(shape->xx * shape->yy - shape->xy * shape->xy, 0); }

/* 1 less the Hellinger distance. */
static double probabilistic_iou(const Gaussian *a, const Gaussian *b) {
    double dx = a->x - b->x, dy = a->y - b->y, xx = (a->xx + b->xx) / 2, yy = (a->yy + b->yy) / 2, xy = (a->xy + b->xy) / 2;
    double spread = fmax(xx * yy - xy * xy, 1e-30), apart = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / spread / 8;
    if (apart > 40) return 0; /* As for most pairs. The formula would round to 0 too. */
    double shared = exp(-fmax(apart, 0)) * sqrt(sqrt(determinant(a) * determinant(b)) / spread);
    return 1 - sqrt(fmax(1 - shared, 0));
}

Tensor step_oriented_nms(Workspace *work, Tensor candidates, Tensor class_scores, double score_threshold,
                         double iou_threshold, size_t max_boxes, bool every_class, bool class_agnostic) {
    REQUIRE(work, candidates.rank == 2 && candidates.shape[1] == WIDTH - 2);
    size_t most = isnan(iou_threshold) ? max_boxes : MOST_CANDIDATES, kept = 0;
    Tensor found = step_non_max_suppression(work, candidates, class_scores, score_threshold, NAN, most, every_class, false);
    if (isnan(iou_threshold)) return found;
    float *rows = found.data;
    Gaussian *shapes = work_take(work, found.shape[0], sizeof *shapes);
    for (size_t i = 0; i < found.shape[0] && kept < max_boxes; i++) {
        shapes[i] = gaussian_of(rows + i * WIDTH);
        bool stays = true;
        for (const Gaussian *better = shapes; stays && better < shapes + i; better++)
            if (class_agnostic || better->label == shapes[i].label) stays = probabilistic_iou(better, shapes + i) <= iou_threshold;
        if (stays) memmove(rows + kept++ * WIDTH, rows + i * WIDTH, WIDTH * sizeof *rows);
    }
    found.shape[0] = kept;
    return found;
}

Tensor step_restore_corners(Workspace *work, Tensor detections, Placement placement, Size picture_size) {
    REQUIRE(work, detections.shape[1] == WIDTH);
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(detections.shape[0], 10));
    const float *row = detections.data;
    float *to = result.data;
    for (size_t i = 0; i < detections.shape[0]; i++, row += WIDTH) {
        double x = ((double)row[0] + row[2]) / 2, y = ((double)row[1] + row[3]) / 2, c = cos(row[6]), s = sin(row[6]);
        /* The top is the side that is nearest to level. Heads give just 45 degrees for a logit of 0, so it is not 0.5. */
        int quarters = (int)fmod(floor(row[6] / QUARTER_TURN + 0.499), 4);
        for (int k = 0; k < 4; k++) {
            int corner = (k + 4 - quarters) % 4;
            double along = (corner == 1 || corner == 2 ? 0.5 : -0.5) * ((double)row[2] - row[0]);
            double across = (corner >= 2 ? 0.5 : -0.5) * ((double)row[3] - row[1]);
            *to++ = (float)to_picture(x + along * c - across * s, 0, placement, picture_size);
            *to++ = (float)to_picture(y + along * s + across * c, 1, placement, picture_size);
        }
        *to++ = row[4];
        *to++ = row[5];
    }
    return result;
}
