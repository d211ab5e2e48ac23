#include "steps/rotated_boxes.h"

#include <string.h>

#include "steps/scores.h"

bool within_limits(const float *box, Numbers limits) {
    for (size_t axis = 0; axis < limits.count / 2; axis++)
        if (!(box[axis] >= limits.at[axis] && box[axis] <= limits.at[axis + 3])) return false;
    return true;
}

static double clamp(double value, double low, double high) { return fmin(fmax(value, low), high); }

/* From above. Seen along the first box, the outline of the second is pressed into it. What that encloses is the area
   that they share, and boxes that touch or coincide need no special case. */
static double shared_area(const float *first, const float *second) {
    double half[] = {first[3] / 2.0, first[4] / 2.0}, heading = first[6], turn = second[6] - heading;
    double dx = (double)second[0] - first[0], dy = (double)second[1] - first[1];
    double corners[4][2], outline[20][2], area = 0;
    for (int k = 0; k < 4; k++) {
        double ahead = (k == 0 || k == 3 ? 0.5 : -0.5) * second[3], aside = (k < 2 ? 0.5 : -0.5) * second[4];
        corners[k][0] = dx * cos(heading) + dy * sin(heading) + ahead * cos(turn) - aside * sin(turn);
        corners[k][1] = dy * cos(heading) - dx * sin(heading) + ahead * sin(turn) + aside * cos(turn);
    }
    for (int k = 0; k < 4; k++) {
        const double *start = corners[k], *end = corners[(k + 1) % 4];
        double along[5] = {0}; /* The start of the edge, and where it crosses the lines of the four sides, in order. */
        for (int side = 0; side < 4; side++) {
            int axis = side % 2, at = side + 1;
            double line = side < 2 ? half[axis] : -half[axis], edge = end[axis] - start[axis];
            double crossing = edge == 0 ? 0 : clamp((line - start[axis]) / edge, 0, 1);
            for (; along[at - 1] > crossing; at--) along[at] = along[at - 1];
            along[at] = crossing;
        }
        for (int i = 0; i < 5; i++)
            for (int axis = 0; axis < 2; axis++)
                outline[5 * k + i][axis] =
                    clamp(start[axis] + along[i] * (end[axis] - start[axis]), -half[axis], half[axis]);
    }
    for (int i = 0; i < 20; i++) area += outline[i][0] * outline[(i + 1) % 20][1] - outline[i][1] * outline[(i + 1) % 20][0];
    return fmax(area, 0) / 2;
}

static double radius_of(const float *box) { return sqrt((double)box[3] * box[3] + (double)box[4] * box[4]) / 2; }

static bool suppresses(const float *better, const float *box, Overlap by, double threshold) {
    double dx = (double)box[0] - better[0], dy = (double)box[1] - better[1], squared = dx * dx + dy * dy;
    if (by == OVERLAP_SQUARED_DISTANCE) return squared <= threshold;
    double reach = radius_of(better) + radius_of(box);
    if (squared >= reach * reach) return false;
    double shared = shared_area(better, box), both = (double)better[3] * better[4] + (double)box[3] * box[4] - shared;
    return shared / fmax(both, 1e-12) > threshold;
}

static bool is_among(float label, Numbers group) {
    for (size_t i = 0; i < group.count; i++)
        if (group.at[i] == label) return true;
    return false;
}

Tensor step_rotated_nms(Workspace *work, Tensor candidates, Table groups, Overlap by, Numbers thresholds,
                        size_t group_candidates, size_t group_boxes, size_t max_boxes, Numbers limits) {
    REQUIRE(work, candidates.rank == 2 && candidates.shape[1] >= 9 && thresholds.count == groups.count);
    size_t width = candidates.shape[1], count = 0, kept = 0, inside = 0;
    const float *rows = tensor_as(work, candidates, TYPE_FLOAT32).data;
    Ranked *ranked = work_take(work, candidates.shape[0], sizeof *ranked);
    for (size_t i = 0; i < candidates.shape[0]; i++)
        if (all_finite(rows + i * width, width)) ranked[count++] = (Ranked){rows[(i + 1) * width - 2], i};
    sort_best_first(ranked, count);

    const float **boxes = work_take(work, count, groups.count * sizeof *boxes);
    for (size_t group = 0; group < groups.count; group++) {
        size_t first = kept, seen = 0;
        for (size_t i = 0; i < count && (!group_boxes || kept - first < group_boxes); i++) {
            const float *box = rows + ranked[i].index * width;
            if (!is_among(box[width - 1], groups.at[group])) continue;
            if (group_candidates && seen++ == group_candidates) break;
            size_t better = first;
            while (better < kept && !suppresses(boxes[better], box, by, thresholds.at[group])) better++;
            if (better == kept) boxes[kept++] = box;
        }
    }

    ranked = work_take(work, kept, sizeof *ranked);
    for (size_t i = 0; i < kept; i++)
        if (within_limits(boxes[i], limits)) ranked[inside++] = (Ranked){boxes[i][width - 2], i};
    sort_best_first(ranked, inside);
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(max_boxes && max_boxes < inside ? max_boxes : inside, width));
    for (size_t i = 0; i < result.shape[0]; i++)
        memcpy((float *)result.data + i * width, boxes[ranked[i].index], width * sizeof(float));
    return result;
}
