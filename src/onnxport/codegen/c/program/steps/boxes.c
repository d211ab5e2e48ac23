#include "steps/boxes.h"

#include <string.h>

#include "steps/scores.h"

#define MOST_CANDIDATES 30000

static double extent(double low, double high) { return high > low ? high - low : 0; }

static double shared_extent(const float *a, const float *b) {
    return extent(a[0] > b[0] ? a[0] : b[0], a[2] < b[2] ? a[2] : b[2]);
}

static double box_iou(const float *a, const float *b) {
    double shared = shared_extent(a, b) * shared_extent(a + 1, b + 1);
    double both = extent(a[0], a[2]) * extent(a[1], a[3]) + extent(b[0], b[2]) * extent(b[1], b[3]) - shared;
    return shared / (both > 1e-12 ? both : 1e-12);
}

Tensor step_non_max_suppression(Workspace *work, Tensor candidates, Tensor class_scores, double score_threshold,
                                double iou_threshold, size_t max_boxes, bool every_class, bool class_agnostic) {
    REQUIRE(work, candidates.rank == 2 && class_scores.rank == 2 && candidates.shape[0] == class_scores.shape[0]);
    REQUIRE(work, candidates.shape[1] >= 4 && class_scores.shape[1] > 0);
    size_t fields = candidates.shape[1], classes = class_scores.shape[1], width = fields + 2, count = 0, kept = 0;
    const float *boxes = tensor_as(work, candidates, TYPE_FLOAT32).data;
    const float *scores = tensor_as(work, class_scores, TYPE_FLOAT32).data;
    size_t room = every_class ? 0 : candidates.shape[0];
    for (size_t at = 0; every_class && at < candidates.shape[0] * classes; at++) room += scores[at] > (float)score_threshold;
    Ranked *ranked = work_take(work, room, sizeof *ranked);
    for (size_t i = 0; i < candidates.shape[0]; i++) {
        size_t first = i * classes + (every_class ? 0 : best_index(scores + i * classes, classes, 1));
        for (size_t at = first; at < first + (every_class ? classes : 1); at++)
            if (scores[at] > (float)score_threshold) ranked[count++] = (Ranked){scores[at], at};
    }
    sort_best_first(ranked, count);

    float *rows = work_take(work, max_boxes, width * sizeof *rows);
    for (size_t i = 0; i < count && i < MOST_CANDIDATES && kept < max_boxes; i++) {
        const float *box = boxes + ranked[i].index / classes * fields;
        float *row = rows + kept * width;
        memcpy(row, box, 4 * sizeof *row);
        row[4] = ranked[i].score;
        row[5] = (float)(ranked[i].index % classes);
        memcpy(row + 6, box + 4, (fields - 4) * sizeof *row);
        bool stays = all_finite(row, width);
        for (const float *better = rows; stays && better < row; better += width)
            stays = !((class_agnostic || better[5] == row[5]) && box_iou(better, row) > iou_threshold);
        kept += stays;
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(kept, width));
}

Tensor step_restore_boxes(Tensor detections, Placement placement, Size picture_size) {
    double start[] = {(double)placement.left, (double)placement.top};
    double resized[] = {(double)placement.width, (double)placement.height};
    double size[] = {(double)picture_size.width, (double)picture_size.height};
    float *value = detections.data;
    for (size_t i = 0; i < detections.shape[0]; i++) {
        for (size_t column = 0; column < detections.shape[1]; column++, value++) {
            if (column == 4 || column == 5) continue;
            double place = (*value - start[column % 2]) * size[column % 2] / resized[column % 2];
            *value = (float)(column < 4 ? fmin(fmax(place, 0), size[column % 2]) : place);
        }
    }
    return detections;
}
