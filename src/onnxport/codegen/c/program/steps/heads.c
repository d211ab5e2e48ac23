#include "steps/heads.h"

#include "steps/scores.h"

static size_t cells_of(Level level) { return level.height * level.width; }

static float value_at(Level level, size_t channel, size_t cell) {
    const Plane *plane = &level.planes[channel];
    return plane->codes ? (float)(plane->codes[cell] - plane->zero_point) * plane->scale : plane->values[cell];
}

Level step_join_channels(Workspace *work, Tensors maps) {
    Level level = {NULL, 0, maps.at[0].shape[2], maps.at[0].shape[3]};
    for (const Tensor *map = maps.at; map < maps.at + maps.count; map++) {
        REQUIRE(work, map->rank == 4 && map->shape[0] > 0);
        REQUIRE(work, map->shape[2] == level.height && map->shape[3] == level.width);
        level.channels += map->shape[1];
    }
    Plane *plane = work_take(work, level.channels, sizeof *plane);
    level.planes = plane;
    for (const Tensor *map = maps.at; map < maps.at + maps.count; map++) {
        const int8_t *codes = map->type == TYPE_INT8 && map->scale > 0 ? map->data : NULL;
        const float *values = codes ? NULL : tensor_as(work, *map, TYPE_FLOAT32).data;
        for (size_t start = 0, c = 0; c < map->shape[1]; c++, start += cells_of(level))
            *plane++ = (Plane){codes ? codes + start : NULL, codes ? NULL : values + start, map->scale, map->zero_point};
    }
    return level;
}

static float score_of(float value, bool is_logit) { return is_logit ? sigmoid(value) : value; }

/* Marks the cells whose score may be above the threshold. It errs towards marking: NMS makes the exact comparison. */
static void mark_above(Plane plane, size_t count, bool logits, double threshold, uint8_t *restrict marks) {
    double share = fmin(threshold, 0.99), bar = share - 1e-3;
    if (logits) bar = share > 0 ? log(share / (1 - share)) - 1e-3 : -INFINITY;
    if (plane.codes) {
        int8_t least = (int8_t)fmin(fmax(ceil(bar / plane.scale) + plane.zero_point, INT8_MIN), INT8_MAX);
        for (size_t i = 0; i < count; i++) marks[i] |= plane.codes[i] >= least;
    } else {
        for (size_t i = 0; i < count; i++) marks[i] |= plane.values[i] >= (float)bar;
    }
}

static size_t count_marks(const uint8_t *marks, size_t count) {
    size_t marked = 0;
    for (size_t i = 0; i < count; i++) marked += marks[i];
    return marked;
}

/* The cells of levels that all have the same channels, and more than `least` of them. */
static size_t count_cells(Workspace *work, Levels levels, size_t least) {
    size_t count = 0;
    for (size_t i = 0; i < levels.count; i++) {
        REQUIRE(work, levels.at[i].channels == levels.at[0].channels && levels.at[i].channels > least);
        count += cells_of(levels.at[i]);
    }
    return count;
}

/* Where a column of a table comes from. */
typedef struct { size_t place[2]; double stride; } Cell;
typedef struct { Tensor table; const Cell *cells; } Decoded;

static double place_of(size_t cell, Table rounded, size_t row, double offset) {
    return rounded.count ? rounded.at[row].at[cell] : (double)cell + offset;
}

static Decoded decode_distances(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                                size_t extras, double score_threshold) {
    REQUIRE(work, strides.count == levels.count && bins > 0);
    REQUIRE(work, !rounded.count || (rounded.count == 5 && rounded.at[0].count == bins && rounded.at[1].count == levels.count));
    for (size_t row = 2; row < rounded.count; row++)
        for (const Level *level = levels.at; level < levels.at + levels.count; level++)
            REQUIRE(work, rounded.at[row].count >= level->width && rounded.at[row].count >= level->height);
    size_t total = count_cells(work, levels, 4 * bins + extras), classes = levels.at[0].channels - 4 * bins - extras;
    uint8_t *marks = work_take_zeros(work, total, 1);
    for (size_t i = 0, start = 0; i < levels.count; start += cells_of(levels.at[i++]))
        for (size_t c = 0; c < classes; c++)
            mark_above(levels.at[i].planes[4 * bins + c], cells_of(levels.at[i]), logits, score_threshold, marks + start);

    size_t kept = count_marks(marks, total);
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(1, 4 + classes + extras, kept));
    Cell *cells = work_take(work, kept, sizeof *cells), *own = cells;
    float *side = work_take(work, bins, sizeof *side), *to = result.data;
    for (size_t i = 0; i < levels.count; i++) {
        Level level = levels.at[i];
        for (size_t cell = 0; cell < cells_of(level); cell++) {
            if (!*marks++) continue;
            *own = (Cell){{cell % level.width, cell / level.width}, (rounded.count ? rounded.at[1] : strides).at[i]};
            float distance[4];
            for (size_t k = 0; k < 4; k++) {
                for (size_t bin = 0; bin < bins; bin++) side[bin] = value_at(level, k * bins + bin, cell);
                distance[k] = bins > 1 ? mean_bin(side, bins, rounded.count ? rounded.at[0].at : NULL) : side[0];
            }
            for (size_t k = 0; k < 2; k++) {
                double low = place_of(own->place[k], rounded, 2, 0.5), high = place_of(own->place[k], rounded, 3, 0.5);
                to[k * kept] = (float)(((low + high) / 2 + (distance[k + 2] - distance[k]) / 2) * own->stride);
                to[(k + 2) * kept] = (float)((high - low + distance[k] + distance[k + 2]) * own->stride);
            }
            for (size_t c = 0; c < classes + extras; c++)
                to[(4 + c) * kept] = score_of(value_at(level, 4 * bins + c, cell), logits && c < classes);
            to++;
            own++;
        }
    }
    return (Decoded){result, cells};
}

Tensor step_yolov8_head(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                        size_t extras, double score_threshold) {
    return decode_distances(work, levels, strides, bins, rounded, logits, extras, score_threshold).table;
}

Tensor step_pose_head(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                      size_t extras, size_t values, double gain, double offset, double score_threshold) {
    REQUIRE(work, (values == 2 || values == 3) && extras % values == 0);
    Decoded found = decode_distances(work, levels, strides, bins, rounded, logits, extras, score_threshold);
    size_t count = found.table.shape[2];
    float *value = (float *)found.table.data + (found.table.shape[1] - extras) * count;
    for (size_t k = 0; k < extras; k++) {
        size_t axis = k % values;
        for (const Cell *cell = found.cells; cell < found.cells + count; cell++, value++)
            if (axis == 2) *value = sigmoid(*value);
            else *value = (float)((gain * *value + place_of(cell->place[axis], rounded, 4, offset)) * cell->stride);
    }
    return found.table;
}

Tensor step_oriented_head(Workspace *work, Levels levels, Numbers strides, size_t bins, Table rounded, bool logits,
                          size_t extras, bool angle_is_logit, double score_threshold) {
    REQUIRE(work, extras == 1);
    Decoded found = decode_distances(work, levels, strides, bins, rounded, logits, extras, score_threshold);
    size_t count = found.table.shape[2];
    float *xs = found.table.data, *ys = xs + count, *angles = xs + (found.table.shape[1] - 1) * count;
    for (size_t i = 0; i < count; i++) {
        Cell cell = found.cells[i];
        if (angle_is_logit) angles[i] = (sigmoid(angles[i]) - 0.25f) * 3.14159265f;
        double middle_x = place_of(cell.place[0], rounded, 2, 0.5) * cell.stride;
        double middle_y = place_of(cell.place[1], rounded, 2, 0.5) * cell.stride;
        double x = xs[i] - middle_x, y = ys[i] - middle_y, cosine = cos(angles[i]), sine = sin(angles[i]);
        xs[i] = (float)(middle_x + x * cosine - y * sine);
        ys[i] = (float)(middle_y + x * sine + y * cosine);
    }
    return found.table;
}

Tensor step_yolov5_head(Workspace *work, Levels levels, Numbers strides, Table anchors, bool logits,
                        double score_threshold) {
    REQUIRE(work, strides.count == levels.count && anchors.count == levels.count && anchors.at[0].count >= 2);
    size_t fields = levels.at[0].channels / (anchors.at[0].count / 2), total = 0;
    for (size_t i = 0; i < levels.count; i++) {
        REQUIRE(work, fields > 5 && levels.at[i].channels == anchors.at[i].count / 2 * fields);
        total += anchors.at[i].count / 2 * cells_of(levels.at[i]);
    }
    /* A score is the objectness times a class's share, so it is never above the objectness. */
    uint8_t *marks = work_take_zeros(work, total, 1);
    for (size_t i = 0, start = 0; i < levels.count; i++)
        for (size_t first = 0; first < levels.at[i].channels; first += fields, start += cells_of(levels.at[i]))
            mark_above(levels.at[i].planes[first + 4], cells_of(levels.at[i]), logits, score_threshold, marks + start);

    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(1, count_marks(marks, total), fields));
    float *row = result.data;
    for (size_t i = 0; i < levels.count; i++) {
        Level level = levels.at[i];
        for (size_t anchor = 0; anchor * fields < level.channels; anchor++) {
            for (size_t cell = 0; cell < cells_of(level); cell++) {
                if (!*marks++) continue;
                for (size_t k = 0; k < fields; k++) row[k] = score_of(value_at(level, anchor * fields + k, cell), logits);
                for (size_t k = 0; k < 2; k++) {
                    row[k] = (float)((2 * row[k] - 0.5 + (k ? cell / level.width : cell % level.width)) * strides.at[i]);
                    row[k + 2] = (float)(4 * row[k + 2] * row[k + 2] * anchors.at[i].at[2 * anchor + k]);
                }
                row += fields;
            }
        }
    }
    return result;
}

Tensor step_yolox_head(Workspace *work, Levels levels, bool logits, double score_threshold) {
    size_t total = count_cells(work, levels, 5), fields = levels.at[0].channels;
    uint8_t *marks = work_take_zeros(work, total, 1);
    float *row = work_take_zeros(work, total, fields * sizeof *row);
    Tensor result = tensor_of(row, TYPE_FLOAT32, SHAPE(1, total, fields));
    for (const Level *level = levels.at; level < levels.at + levels.count; level++) {
        mark_above(level->planes[4], cells_of(*level), logits, score_threshold, marks);
        for (size_t cell = 0; cell < cells_of(*level); cell++, row += fields, marks++)
            for (size_t k = 0; k < fields && *marks; k++)
                row[k] = score_of(value_at(*level, k, cell), logits && k >= 4);
    }
    return result;
}

/* [1, cells, end - first], from these channels. */
static Tensor cell_rows(Workspace *work, Level level, size_t first, size_t end, bool are_logits) {
    REQUIRE(work, first <= end && end <= level.channels);
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(1, cells_of(level), end - first));
    float *to = result.data;
    for (size_t cell = 0; cell < cells_of(level); cell++)
        for (size_t c = first; c < end; c++) *to++ = score_of(value_at(level, c, cell), are_logits);
    return result;
}

void step_nanodet_head(Workspace *work, Levels levels, size_t classes, Tensor **results) {
    for (size_t i = 0; i < levels.count; i++) {
        *results[i] = cell_rows(work, levels.at[i], 0, classes, true);
        *results[levels.count + i] = cell_rows(work, levels.at[i], classes, levels.at[i].channels, false);
    }
}

Tensor step_fastestdet_head(Workspace *work, Level level) {
    REQUIRE(work, level.channels > 5);
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(1, level.channels, level.height, level.width));
    float *to = result.data;
    for (size_t cell = 0, cells = cells_of(level); cell < cells; cell++) {
        for (size_t c = 0; c < level.channels; c++) to[c * cells + cell] = value_at(level, c, cell);
        to[cell] = sigmoid(to[cell]);
        softmax_in_place(to + 5 * cells + cell, level.channels - 5, cells);
    }
    return result;
}

void step_yunet_head(Workspace *work, Levels levels, Tensor **results) {
    for (size_t i = 0; i < levels.count; i++) {
        size_t bounds[] = {0, 1, 2, 6, levels.at[i].channels}; /* The class, the objectness, the box, the landmarks. */
        for (size_t part = 0; part < 4; part++)
            *results[part * levels.count + i] = cell_rows(work, levels.at[i], bounds[part], bounds[part + 1], part < 2);
    }
}

void step_ssd_head(Workspace *work, Levels levels, Table steps, Table priors, Numbers variances, Tensor *scores,
                   Tensor *boxes) {
    REQUIRE(work, steps.count == levels.count && priors.count == levels.count && priors.at[0].count >= 2);
    size_t fields = levels.at[0].channels / (priors.at[0].count / 2), classes = fields - 4, total = 0;
    for (size_t i = 0; i < levels.count; i++) {
        REQUIRE(work, fields > 4 && levels.at[i].channels == priors.at[i].count / 2 * fields);
        total += priors.at[i].count / 2 * cells_of(levels.at[i]);
    }
    *scores = tensor_new(work, TYPE_FLOAT32, SHAPE(1, total, classes));
    *boxes = tensor_new(work, TYPE_FLOAT32, SHAPE(1, total, 4));
    float *score = scores->data, *box = boxes->data;
    for (size_t i = 0; i < levels.count; i++) {
        Level level = levels.at[i];
        size_t count = priors.at[i].count / 2;
        for (size_t at = 0; at < cells_of(level) * count; at++, score += classes, box += 4) {
            size_t cell = at / count, prior = at % count, offsets = count * classes + 4 * prior;
            for (size_t c = 0; c < classes; c++) score[c] = value_at(level, prior * classes + c, cell);
            softmax_in_place(score, classes, 1);
            for (size_t k = 0; k < 2; k++) {
                double size = priors.at[i].at[2 * prior + k], place = (double)(k ? cell / level.width : cell % level.width);
                double center = fmin((place + 0.5) * steps.at[i].at[k], 1);
                double power = variances.at[1] * value_at(level, offsets + 2 + k, cell);
                center += variances.at[0] * value_at(level, offsets + k, cell) * size;
                size *= exp(power > 30 ? 30 : power);
                box[k] = (float)(center - size / 2);
                box[k + 2] = (float)(center + size / 2);
            }
        }
    }
}
