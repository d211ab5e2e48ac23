#include "steps/boxes.h"

#include <string.h>

#include "steps/scores.h"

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
        for (const float *better = rows; stays && !isnan(iou_threshold) && better < row; better += width)
            stays = !((class_agnostic || better[5] == row[5]) && box_iou(better, row) > iou_threshold);
        kept += stays;
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(kept, width));
}

double to_picture(double place, size_t axis, Placement placement, Size picture_size) {
    if (axis) return (place - (double)placement.top) * (double)picture_size.height / (double)placement.height;
    return (place - (double)placement.left) * (double)picture_size.width / (double)placement.width;
}

float within_picture(double place, size_t axis, Placement placement, Size picture_size) {
    double side = (double)(axis ? picture_size.height : picture_size.width);
    return (float)fmin(fmax(to_picture(place, axis, placement, picture_size), 0), side);
}

Tensor step_restore_boxes(Tensor detections, Placement placement, Size picture_size) {
    float *row = detections.data;
    for (size_t i = 0, width = detections.shape[1]; i < detections.shape[0]; i++, row += width) {
        for (size_t k = 0; k < 4; k++) row[k] = within_picture(row[k], k % 2, placement, picture_size);
        for (size_t k = 6; k < width; k++) row[k] = (float)to_picture(row[k], k % 2, placement, picture_size);
    }
    return detections;
}

Tensor step_restore_keypoints(Workspace *work, Tensor detections, Placement placement, Size picture_size, size_t values) {
    REQUIRE(work, (values == 2 || values == 3) && (detections.shape[1] - 6) % values == 0);
    size_t points = (detections.shape[1] - 6) / values;
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(detections.shape[0], 6 + 3 * points));
    const float *from = detections.data;
    float *to = result.data;
    for (size_t i = 0; i < detections.shape[0]; i++) {
        for (size_t k = 0; k < 6; k++, from++) *to++ = k < 4 ? within_picture(*from, k % 2, placement, picture_size) : *from;
        for (size_t point = 0; point < points; point++) {
            for (size_t axis = 0; axis < 2; axis++) *to++ = within_picture(*from++, axis, placement, picture_size);
            *to++ = values == 3 ? *from++ : 1;
        }
    }
    return result;
}
