#include "steps/decoders.h"

#include <string.h>

#include "steps/arrays.h"
#include "steps/scores.h"

typedef struct { float *data; size_t count, width; } Rows;
typedef struct { float x, y, stride; } Cell;

static float *row_at(Rows rows, size_t index) { return rows.data + index * rows.width; }

/* Of [N, rows, columns]. */
static Rows rows_of(Workspace *work, Tensor output) {
    REQUIRE(work, output.rank == 3 && output.shape[0] > 0);
    output.shape[0] = 1;
    return (Rows){tensor_as(work, output, TYPE_FLOAT32).data, output.shape[1], output.shape[2]};
}

static Rows new_rows(Workspace *work, size_t count, size_t width, Tensor *result) {
    *result = tensor_new(work, TYPE_FLOAT32, SHAPE(count, width));
    return (Rows){result->data, count, width};
}

/* The rows of `count` levels, one after the other. */
static Rows stacked(Workspace *work, const Tensor *levels, size_t count) {
    Rows all = {NULL, 0, levels[0].shape[2]};
    for (size_t i = 0; i < count; i++) {
        REQUIRE(work, levels[i].rank == 3 && levels[i].shape[2] == all.width);
        all.count += levels[i].shape[1];
    }
    all.data = work_take(work, all.count, all.width * sizeof(float));
    for (size_t i = 0, done = 0; i < count; done += levels[i++].shape[1])
        memcpy(row_at(all, done), rows_of(work, levels[i]).data, levels[i].shape[1] * all.width * sizeof(float));
    return all;
}

/* The levels follow each other, each row by row. */
static Cell *grid_cells(Workspace *work, Size size, Numbers strides, size_t count) {
    Cell *cells = work_take(work, count, sizeof *cells);
    size_t made = 0;
    for (size_t level = 0; level < strides.count; level++) {
        size_t stride = (size_t)strides.at[level];
        for (size_t y = 0; y * stride < size.height; y++)
            for (size_t x = 0; x * stride < size.width; x++, made++)
                if (made < count) cells[made] = (Cell){(float)x, (float)y, (float)stride};
    }
    REQUIRE(work, made == count);
    return cells;
}

static void set_corners(float *box, double x, double y, double width, double height) {
    box[0] = (float)(x - width / 2);
    box[1] = (float)(y - height / 2);
    box[2] = (float)(x + width / 2);
    box[3] = (float)(y + height / 2);
}

static void set_scaled(float *box, const float *row, Numbers scale) {
    set_corners(box, row[0] * scale.at[0], row[1] * scale.at[1], row[2] * scale.at[0], row[3] * scale.at[1]);
}

/* Unlike fminf and fmaxf, it keeps a value that is not a number, so that its box is dropped. */
static float clip(float value, float low, float high) { return value < low ? low : value > high ? high : value; }

static void set_from_cell(float *box, const float *row, Cell cell) {
    double width = expf(clip(row[2], -INFINITY, 30)), height = expf(clip(row[3], -INFINITY, 30)), stride = cell.stride;
    set_corners(box, (row[0] + cell.x) * stride, (row[1] + cell.y) * stride, width * stride, height * stride);
}

/* Column 4 is the objectness, and the classes follow it. */
static void scores_by_objectness(Workspace *work, Rows rows, Tensor *class_scores) {
    REQUIRE(work, rows.width > 5);
    float *to = new_rows(work, rows.count, rows.width - 5, class_scores).data;
    for (size_t i = 0; i < rows.count; i++)
        for (size_t c = 5; c < rows.width; c++) *to++ = row_at(rows, i)[4] * row_at(rows, i)[c];
}

static void copy_columns(Workspace *work, Rows rows, size_t first, size_t count, Tensor *result) {
    Rows to = new_rows(work, rows.count, count, result);
    for (size_t i = 0; i < rows.count; i++) memcpy(row_at(to, i), row_at(rows, i) + first, count * sizeof(float));
}

/* Candidates for the rows of the table, with their extras. Their boxes are not set. */
static Rows with_extras(Workspace *work, Rows table, Numbers extras, Tensor *candidates) {
    REQUIRE(work, table.width > 4 + extras.count);
    Rows boxes = new_rows(work, table.count, 4 + extras.count, candidates);
    for (size_t i = 0, first = table.width - extras.count; i < table.count; i++)
        for (size_t k = 0; k < extras.count; k++) row_at(boxes, i)[4 + k] = (float)(row_at(table, i)[first + k] * extras.at[k]);
    return boxes;
}

void step_decode_yolov8(Workspace *work, Tensor output, bool transposed, Numbers scale, Numbers extras,
                        Tensor *candidates, Tensor *class_scores) {
    Rows rows = rows_of(work, transposed ? output : step_transpose(work, output, NUMBERS(0, 2, 1)));
    Rows boxes = with_extras(work, rows, extras, candidates);
    for (size_t i = 0; i < rows.count; i++) set_scaled(row_at(boxes, i), row_at(rows, i), scale);
    copy_columns(work, rows, 4, rows.width - 4 - extras.count, class_scores);
}

void step_decode_yolov5(Workspace *work, Tensor output, Numbers scale, Tensor *candidates, Tensor *class_scores) {
    Rows rows = rows_of(work, output), boxes = new_rows(work, rows.count, 4, candidates);
    scores_by_objectness(work, rows, class_scores);
    for (size_t i = 0; i < rows.count; i++) set_scaled(row_at(boxes, i), row_at(rows, i), scale);
}

void step_decode_yolox(Workspace *work, Tensor output, Size size, Numbers strides, Tensor *candidates,
                       Tensor *class_scores) {
    Rows rows = rows_of(work, output), boxes = new_rows(work, rows.count, 4, candidates);
    const Cell *cells = grid_cells(work, size, strides, rows.count);
    scores_by_objectness(work, rows, class_scores);
    for (size_t i = 0; i < rows.count; i++) set_from_cell(row_at(boxes, i), row_at(rows, i), cells[i]);
}

void step_decode_nanodet(Workspace *work, Tensors outputs, Size size, Numbers strides, Tensor *candidates,
                         Tensor *class_scores) {
    size_t levels = strides.count;
    REQUIRE(work, outputs.count == 2 * levels);
    Rows scores = stacked(work, outputs.at, levels), bins = stacked(work, outputs.at + levels, levels);
    REQUIRE(work, bins.count == scores.count && bins.width > 0 && bins.width % 4 == 0);
    const Cell *cells = grid_cells(work, size, strides, scores.count);
    Rows boxes = new_rows(work, scores.count, 4, candidates);
    for (size_t i = 0; i < scores.count; i++) {
        for (size_t side = 0; side < 4; side++) {
            float distance = mean_bin(row_at(bins, i) + side * bins.width / 4, bins.width / 4, NULL);
            float middle = (side % 2 ? cells[i].y : cells[i].x) + 0.5f;
            row_at(boxes, i)[side] = (side < 2 ? middle - distance : middle + distance) * cells[i].stride;
        }
    }
    *class_scores = tensor_of(scores.data, TYPE_FLOAT32, SHAPE(scores.count, scores.width));
}

void step_decode_fastestdet(Workspace *work, Tensor output, Size size, Tensor *candidates, Tensor *class_scores) {
    REQUIRE(work, output.rank == 4 && output.shape[0] > 0 && output.shape[1] > 5);
    size_t height = output.shape[2], width = output.shape[3];
    float *cells = tensor_as(work, step_to_layout(work, output, LAYOUT_NHWC), TYPE_FLOAT32).data;
    Rows rows = {cells, height * width, output.shape[1]}, boxes = new_rows(work, rows.count, 4, candidates);
    float *scores = new_rows(work, rows.count, rows.width - 5, class_scores).data;
    for (size_t i = 0; i < rows.count; i++) {
        const float *row = row_at(rows, i);
        double x = ((double)(i % width) + tanhf(row[1])) / width, y = ((double)(i / width) + tanhf(row[2])) / height;
        set_corners(row_at(boxes, i), x * size.width, y * size.height, (double)sigmoid(row[3]) * size.width,
                    (double)sigmoid(row[4]) * size.height);
        float found = powf(clip(row[0], 0, INFINITY), 0.6f);
        for (size_t c = 5; c < rows.width; c++) *scores++ = found * powf(clip(row[c], 0, INFINITY), 0.4f);
    }
}

void step_decode_yunet(Workspace *work, Tensors outputs, Size size, Numbers strides, Tensor *candidates,
                       Tensor *class_scores) {
    size_t levels = strides.count;
    REQUIRE(work, outputs.count == 4 * levels);
    Rows face = stacked(work, outputs.at, levels), found = stacked(work, outputs.at + levels, levels);
    Rows offsets = stacked(work, outputs.at + 2 * levels, levels), points = stacked(work, outputs.at + 3 * levels, levels);
    REQUIRE(work, found.count == face.count && offsets.count == face.count && points.count == face.count);
    REQUIRE(work, face.width == 1 && found.width == 1 && offsets.width == 4);
    const Cell *cells = grid_cells(work, size, strides, face.count);
    Rows boxes = new_rows(work, face.count, 4 + points.width, candidates);
    float *scores = new_rows(work, face.count, 1, class_scores).data;
    for (size_t i = 0; i < face.count; i++) {
        set_from_cell(row_at(boxes, i), row_at(offsets, i), cells[i]);
        for (size_t k = 0; k < points.width; k++)
            row_at(boxes, i)[4 + k] = (row_at(points, i)[k] + (k % 2 ? cells[i].y : cells[i].x)) * cells[i].stride;
        scores[i] = sqrtf(clip(face.data[i], 0, 1) * clip(found.data[i], 0, 1));
    }
}

void step_decode_ssd(Workspace *work, Tensor scores, Tensor boxes, Size size, Tensor *candidates, Tensor *class_scores) {
    Rows classes = rows_of(work, scores), shares = rows_of(work, boxes);
    REQUIRE(work, classes.count == shares.count && classes.width > 1 && shares.width == 4);
    float *corners = new_rows(work, shares.count, 4, candidates).data;
    for (size_t i = 0; i < 4 * shares.count; i++) corners[i] = shares.data[i] * (float)(i % 2 ? size.height : size.width);
    copy_columns(work, classes, 1, classes.width - 1, class_scores);
}

/* The outputs as one table, with a row for each box. */
static Rows side_by_side(Workspace *work, Tensors outputs, bool batched, Numbers transposed) {
    Rows table = {NULL, 0, 0}, *parts = work_take(work, outputs.count, sizeof *parts);
    bool *turned = work_take_zeros(work, outputs.count, sizeof *turned);
    for (size_t i = 0; i < transposed.count; i++) {
        REQUIRE(work, transposed.at[i] < (double)outputs.count);
        turned[(size_t)transposed.at[i]] = true;
    }
    for (size_t i = 0; i < outputs.count; i++) {
        Tensor part = outputs.at[i];
        REQUIRE(work, part.rank > batched && (!batched || part.shape[0] > 0));
        int leading = batched + (part.rank > batched + 2 && part.shape[batched] == 1);
        REQUIRE(work, !turned[i] || part.rank == leading + 2);
        size_t first = part.shape[leading], rest = 1;
        for (int axis = leading + 1; axis < part.rank; axis++) rest *= part.shape[axis];
        parts[i] = (Rows){tensor_as(work, part, TYPE_FLOAT32).data, turned[i] ? rest : first, turned[i] ? first : rest};
        REQUIRE(work, parts[i].count == parts[0].count);
        table.count = parts[i].count;
        table.width += parts[i].width;
    }
    table.data = work_take(work, table.count, table.width * sizeof(float));
    for (size_t i = 0, start = 0; i < outputs.count; start += parts[i++].width)
        for (size_t row = 0; row < table.count; row++)
            for (size_t k = 0; k < parts[i].width; k++)
                row_at(table, row)[start + k] = turned[i] ? parts[i].data[k * table.count + row] : row_at(parts[i], row)[k];
    return table;
}

static void require_columns(Workspace *work, Rows table, Numbers columns) {
    for (size_t k = 0; k < columns.count; k++)
        if (!(columns.at[k] < (double)table.width))
            work_fail(work, "The outputs have too few columns for boxes, scores and classes.");
}

static void set_from_columns(float *box, const float *row, Numbers columns, Form form, Numbers scale) {
    double values[4];
    for (size_t k = 0; k < 4; k++) values[k] = row[(size_t)columns.at[k]] * scale.at[k % 2];
    for (size_t k = 0; k < 4; k++) box[k] = (float)(form == FORM_TOP_LEFT && k >= 2 ? values[k - 2] + values[k] : values[k]);
    if (form == FORM_CENTER) set_corners(box, values[0], values[1], values[2], values[3]);
}

void step_decode_final(Workspace *work, Tensors outputs, Numbers columns, Form form, Numbers scale, bool batched,
                       Numbers transposed, Numbers extras, Tensor *candidates, Tensor *class_scores) {
    Rows table = side_by_side(work, outputs, batched, transposed);
    REQUIRE(work, columns.count == 6 && table.width > extras.count);
    require_columns(work, table, columns);
    size_t classes = 1, count = 0;
    for (size_t i = 0; i < table.count; i++) {
        float fields[6];
        for (size_t k = 0; k < 6; k++) fields[k] = row_at(table, i)[(size_t)columns.at[k]];
        if (!all_finite(fields, 6) || fields[5] < 0 || fields[5] >= 65536) continue;
        if (!all_finite(row_at(table, i + 1) - extras.count, extras.count)) continue;
        if (rintf(fields[5]) >= (float)classes) classes = (size_t)rintf(fields[5]) + 1;
        memmove(row_at(table, count++), row_at(table, i), table.width * sizeof(float));
    }
    table.count = count;
    Rows boxes = with_extras(work, table, extras, candidates), scores = new_rows(work, count, classes, class_scores);
    memset(scores.data, 0, tensor_bytes(*class_scores));
    for (size_t i = 0; i < count; i++) {
        const float *row = row_at(table, i);
        set_from_columns(row_at(boxes, i), row, columns, form, scale);
        row_at(scores, i)[(size_t)rintf(row[(size_t)columns.at[5]])] = row[(size_t)columns.at[4]];
    }
}

void step_decode_table(Workspace *work, Tensors outputs, Numbers columns, Numbers objectness, Numbers scores, Form form,
                       Numbers scale, bool batched, Numbers transposed, Numbers extras, Tensor *candidates,
                       Tensor *class_scores) {
    Rows table = side_by_side(work, outputs, batched, transposed);
    REQUIRE(work, columns.count == 4 && scores.count == 2 && scores.at[0] < scores.at[1]);
    require_columns(work, table, columns);
    require_columns(work, table, objectness);
    require_columns(work, table, NUMBERS(scores.at[1] - 1));
    size_t first = (size_t)scores.at[0], classes = (size_t)scores.at[1] - first;
    Rows boxes = with_extras(work, table, extras, candidates), found = new_rows(work, table.count, classes, class_scores);
    for (size_t i = 0; i < table.count; i++) {
        const float *row = row_at(table, i);
        float factor = objectness.count ? row[(size_t)objectness.at[0]] : 1;
        set_from_columns(row_at(boxes, i), row, columns, form, scale);
        for (size_t c = 0; c < classes; c++) row_at(found, i)[c] = row[first + c] * factor;
    }
}

void step_decode_detr(Workspace *work, Tensor logits, Tensor boxes, Size picture_size, Tensor *candidates,
                      Tensor *class_scores) {
    Rows classes = rows_of(work, logits), shares = rows_of(work, boxes);
    REQUIRE(work, classes.count == shares.count && classes.width > 1 && shares.width == 4);
    Rows corners = new_rows(work, shares.count, 4, candidates);
    Rows scores = new_rows(work, classes.count, classes.width - 1, class_scores);
    float *row = work_take(work, classes.width, sizeof *row);
    for (size_t i = 0; i < shares.count; i++) {
        set_scaled(row_at(corners, i), row_at(shares, i), NUMBERS(picture_size.width, picture_size.height));
        softmax_in_place(memcpy(row, row_at(classes, i), classes.width * sizeof *row), classes.width, 1);
        memcpy(row_at(scores, i), row, scores.width * sizeof *row);
    }
}
