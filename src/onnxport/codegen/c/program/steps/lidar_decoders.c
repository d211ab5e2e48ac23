#include "steps/lidar_decoders.h"

#include <string.h>

#include "steps/rotated_boxes.h"
#include "steps/scores.h"

#define PI 3.14159265358979323846

static double score_of(double logit) { return 1 / (1 + exp(-logit)); }

/* The places whose sigmoid reaches the threshold, best first. Returns how many there are. */
static size_t best_scores(const float *logits, size_t count, double threshold, size_t most, Ranked *ranked) {
    double least = threshold > 0 ? log(threshold / (1 - threshold)) : -INFINITY;
    size_t found = 0;
    for (size_t i = 0; i < count; i++)
        if (logits[i] >= least) ranked[found++] = (Ranked){logits[i], i};
    sort_best_first(ranked, found);
    return most && most < found ? most : found;
}

/* The channels of a map that has the size of `like`. */
static size_t channels_of(Workspace *work, Tensor map, Tensor like) {
    REQUIRE(work, map.rank == 4 && map.shape[0] == 1 && map.shape[2] == like.shape[2] && map.shape[3] == like.shape[3]);
    return map.shape[1];
}

static double with_direction(double heading, size_t bin, size_t bins, double offset, double limit) {
    double period = 2 * PI / (double)bins, turned = heading - offset;
    return turned + ((double)bin - floor(turned / period + limit)) * period + offset;
}

Tensor step_decode_anchors(Workspace *work, Tensor cls, Tensor box, Tensors direction, Table anchors,
                           double score_threshold, size_t max_candidates, bool every_class, bool sincos,
                           double direction_offset, double direction_limit) {
    size_t kinds = anchors.count, cells = cls.shape[2] * cls.shape[3];
    size_t classes = channels_of(work, cls, cls) / kinds, fields = channels_of(work, box, cls) / kinds;
    size_t bins = direction.count ? channels_of(work, direction.at[0], cls) / kinds : 0, width = fields - sincos + 2;
    REQUIRE(work, classes > 0 && fields >= (sincos ? 8u : 7u) && direction.count == (bins ? 1u : 0u));
    const float *logits = tensor_as(work, cls, TYPE_FLOAT32).data;
    const float *directions = bins ? tensor_as(work, direction.at[0], TYPE_FLOAT32).data : NULL;
    float *best = work_take(work, cells * kinds, sizeof *best);
    for (size_t i = 0; i < cells * kinds; i++) {
        const float *own = logits + i % kinds * classes * cells + i / kinds;
        best[i] = own[best_index(own, classes, cells) * cells];
    }
    Ranked *ranked = work_take(work, cells * kinds, sizeof *ranked);
    size_t count = best_scores(best, cells * kinds, score_threshold, max_candidates, ranked), made = 0;

    float *rows = work_take(work, count * (every_class ? classes : 1), width * sizeof *rows);
    float *row = work_take(work, width, sizeof *row);
    double *t = work_take(work, fields, sizeof *t);
    for (size_t i = 0; i < count; i++) {
        size_t cell = ranked[i].index / kinds, kind = ranked[i].index % kinds;
        const double *anchor = anchors.at[kind].at, diagonal = hypot(anchor[5], anchor[6]);
        for (size_t k = 0; k < fields; k++) t[k] = tensor_get(&box, (kind * fields + k) * cells + cell);
        double heading = sincos ? atan2(t[7] + sin(anchor[8]), t[6] + cos(anchor[8])) : t[6] + anchor[8];
        if (bins) {
            size_t bin = best_index(directions + kind * bins * cells + cell, bins, cells);
            heading = with_direction(heading, bin, bins, direction_offset, direction_limit);
        }
        row[0] = (float)(t[0] * diagonal + anchor[0] + (double)(cell % cls.shape[3]) * anchor[2]);
        row[1] = (float)(t[1] * diagonal + anchor[1] + (double)(cell / cls.shape[3]) * anchor[3]);
        row[2] = (float)(t[2] * anchor[7] + anchor[4]);
        for (size_t k = 3; k < 6; k++) row[k] = (float)(exp(t[k]) * anchor[k + 2]);
        row[6] = (float)heading;
        for (size_t k = 7; k < width - 2; k++) row[k] = (float)t[k + sincos];
        const float *own = logits + kind * classes * cells + cell;
        for (size_t label = 0, first = best_index(own, classes, cells); label < classes; label++) {
            double score = score_of(own[label * cells]);
            if (every_class ? !(score >= score_threshold) : label != first) continue;
            row[width - 2] = (float)score;
            row[width - 1] = (float)label;
            memcpy(rows + made++ * width, row, width * sizeof *row);
        }
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(made, width));
}

Tensor step_decode_centres(Workspace *work, Tensors maps, Table labels, Numbers origin, Numbers cell_size,
                           bool log_sizes, double score_threshold, size_t max_candidates, Numbers limits) {
    size_t per_head = maps.count / labels.count, made = 0;
    REQUIRE(work, (per_head == 5 || per_head == 6) && max_candidates > 0);
    const size_t channels[] = {2, 1, 3, 2, per_head == 6 ? maps.at[4].shape[1] : 0}, width = 9 + channels[4];
    float *rows = work_take(work, labels.count * max_candidates, width * sizeof *rows);
    for (size_t head = 0; head < labels.count; head++) {
        const Tensor *fields = maps.at + head * per_head, heat = fields[per_head - 1];
        REQUIRE(work, channels_of(work, heat, heat) == labels.at[head].count);
        for (size_t k = 0; k < per_head - 1; k++) REQUIRE(work, channels_of(work, fields[k], heat) == channels[k]);
        size_t mark = work->used, cells = heat.shape[2] * heat.shape[3];
        const float *logits = tensor_as(work, heat, TYPE_FLOAT32).data;
        Ranked *ranked = work_take(work, tensor_count(heat), sizeof *ranked);
        size_t count = best_scores(logits, tensor_count(heat), score_threshold, max_candidates, ranked);
        for (size_t i = 0; i < count; i++) {
            size_t cell = ranked[i].index % cells;
            float *row = rows + made * width;
            for (size_t k = 0; k < 2; k++) {
                double place = (double)(k ? cell / heat.shape[3] : cell % heat.shape[3]);
                row[k] = (float)((place + tensor_get(&fields[0], k * cells + cell)) * cell_size.at[k] + origin.at[k]);
            }
            row[2] = (float)tensor_get(&fields[1], cell);
            for (size_t k = 0; k < 3; k++) {
                double size = tensor_get(&fields[2], k * cells + cell);
                row[3 + k] = (float)(log_sizes ? exp(size) : size);
            }
            row[6] = (float)atan2(tensor_get(&fields[3], cell), tensor_get(&fields[3], cells + cell));
            for (size_t k = 0; k < channels[4]; k++) row[7 + k] = (float)tensor_get(&fields[4], k * cells + cell);
            row[width - 2] = (float)score_of(ranked[i].score);
            row[width - 1] = (float)labels.at[head].at[ranked[i].index / cells];
            made += within_limits(row, limits);
        }
        work->used = mark;
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(made, width));
}
