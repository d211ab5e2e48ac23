#include "steps/text_regions.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "steps/scores.h"

#define REGION_COLUMNS 9
#define MIN_CORE_SIDE 3   /* In pixels of the map. */
#define MIN_REGION_SIDE 4 /* In pixels of the picture. */

typedef struct { int64_t x, y; } Point;
/* `parent` leads to the first run of its patch, and `next` to the following one, or is 0 after the last. */
typedef struct { int32_t row, first, last; size_t parent, next; } Run;
/* The lowest and the highest dot product with `axis`, and with that axis turned by a right angle. */
typedef struct { Point axis; double low[2], high[2]; } Rectangle;

Tensor step_resize_to_multiple(Workspace *work, Tensor pixels, size_t shorter, size_t longer, size_t multiple) {
    Size own = picture_size_of(work, pixels);
    double high = (double)own.height, wide = (double)own.width;
    double factor = fmin(fmax((double)shorter / fmin(high, wide), 1), (double)longer / fmax(high, wide));
    return step_resize(work, pixels, (size_t)fmax(rint(high * factor / (double)multiple), 1) * multiple,
                       (size_t)fmax(rint(wide * factor / (double)multiple), 1) * multiple);
}

Tensor step_text_map(Workspace *work, Tensor output, bool logits) {
    REQUIRE(work, output.rank == 4 && tensor_count(output) > 0);
    float *scores = tensor_as(work, output, TYPE_FLOAT32).data;
    Tensor map = tensor_of(scores, TYPE_FLOAT32, SHAPE(output.shape[2], output.shape[3]));
    if (!logits) return map;
    map = tensor_new(work, TYPE_FLOAT32, map.rank, map.shape);
    for (size_t i = 0, count = tensor_count(map); i < count; i++) ((float *)map.data)[i] = sigmoid(scores[i]);
    return map;
}

Placement step_whole_map(Tensor probabilities) {
    return (Placement){0, 0, probabilities.shape[0], probabilities.shape[1]};
}

/* Finds the horizontal runs above the threshold, after a dilation by 2x2. Without `runs`, it only counts them. */
static size_t find_runs(Tensor map, float threshold, Run *runs) {
    size_t count = 0, width = map.shape[1];
    for (size_t y = 0; y < map.shape[0]; y++) {
        const float *row = (const float *)map.data + y * width, *above = y ? row - width : row;
        bool was_marked = false, is_in_run = false;
        for (size_t x = 0; x < width; x++) {
            bool is_marked = row[x] > threshold || above[x] > threshold, is_set = is_marked || was_marked;
            if (is_set && !is_in_run) {
                if (runs) runs[count] = (Run){(int32_t)y, (int32_t)x, (int32_t)x, count, 0};
                count++;
            }
            if (is_set && runs) runs[count - 1].last = (int32_t)x;
            was_marked = is_marked;
            is_in_run = is_set;
        }
    }
    return count;
}

static size_t root_of(Run *runs, size_t index) {
    while (runs[index].parent != index) {
        runs[index].parent = runs[runs[index].parent].parent;
        index = runs[index].parent;
    }
    return index;
}

/* Links the runs that touch, also at a corner. Returns how many patches they make. */
static size_t connect_runs(Run *runs, size_t count) {
    size_t patches = 0;
    for (size_t index = 0, above = 0; index < count; index++) {
        Run run = runs[index];
        while (runs[above].row < run.row - 1 || (runs[above].row == run.row - 1 && runs[above].last < run.first - 1))
            above++;
        for (size_t other = above; runs[other].row == run.row - 1 && runs[other].first <= run.last + 1; other++) {
            size_t a = root_of(runs, other), b = root_of(runs, index);
            runs[a > b ? a : b].parent = a > b ? b : a;
        }
    }
    for (size_t index = count; index--;) {
        size_t root = root_of(runs, index);
        if (root == index) {
            patches++;
        } else {
            runs[index].next = runs[root].next;
            runs[root].next = index;
        }
    }
    return patches;
}

/* Andrew's algorithm, for points that are sorted by y and then by x. `hull` needs room for twice as many. */
static size_t convex_hull(const Point *points, size_t count, Point *hull) {
    size_t size = 0;
    for (int is_back = 0; is_back < 2; is_back++) {
        size_t start = size;
        for (size_t i = 0; i < count; i++) {
            Point point = points[is_back ? count - 1 - i : i];
            for (; size - start > 1; size--) {
                Point a = hull[size - 2], b = hull[size - 1];
                if ((b.x - a.x) * (point.y - a.y) > (b.y - a.y) * (point.x - a.x)) break;
            }
            hull[size++] = point;
        }
        size--;
    }
    return size;
}

static double along(Point axis, Point point) { return (double)(point.x * axis.x + point.y * axis.y); }
static double across(Point axis, Point point) { return (double)(point.y * axis.x - point.x * axis.y); }
static double side_of(const Rectangle *box, int axis) { return box->high[axis] - box->low[axis]; }

static Rectangle rectangle_along(Point axis, const Point *hull, size_t count) {
    Rectangle box = {axis, {INFINITY, INFINITY}, {-INFINITY, -INFINITY}};
    for (size_t i = 0; i < count; i++) {
        double products[2] = {along(axis, hull[i]), across(axis, hull[i])};
        for (int k = 0; k < 2; k++) {
            box.low[k] = fmin(box.low[k], products[k]);
            box.high[k] = fmax(box.high[k], products[k]);
        }
    }
    return box;
}

/* Its axis points right, along the side that covers more columns. */
static Rectangle smallest_rectangle(const Point *hull, size_t count) {
    Point axis = {1, 0};
    double least = INFINITY;
    for (size_t i = 0; i < count; i++) {
        Point edge = {hull[(i + 1) % count].x - hull[i].x, hull[(i + 1) % count].y - hull[i].y};
        Rectangle box = rectangle_along(edge, hull, count);
        double length = side_of(&box, 0), height = side_of(&box, 1), area = length * height / along(edge, edge);
        if (area < least) {
            least = area;
            axis = length * fabs((double)edge.x) >= height * fabs((double)edge.y) ? edge : (Point){-edge.y, edge.x};
        }
    }
    return rectangle_along(axis.x < 0 ? (Point){-axis.x, -axis.y} : axis, hull, count);
}

/* x and y of each corner, clockwise from the top left. */
static void corners_of(const Rectangle *box, double corners[8]) {
    double x = (double)box->axis.x, y = (double)box->axis.y, square = along(box->axis, box->axis);
    for (int i = 0; i < 4; i++) {
        double u = i == 1 || i == 2 ? box->high[0] : box->low[0], v = i >= 2 ? box->high[1] : box->low[1];
        corners[2 * i] = (u * x - v * y) / square;
        corners[2 * i + 1] = (u * y + v * x) / square;
    }
}

static Point edge_from(const Point corners[4], int i) {
    return (Point){corners[(i + 1) % 4].x - corners[i].x, corners[(i + 1) % 4].y - corners[i].y};
}

static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* With the pixels that the outline is drawn on. */
static double mean_inside(Tensor map, const Point corners[4]) {
    int64_t height = (int64_t)map.shape[0], width = (int64_t)map.shape[1];
    Point low = corners[0], high = low;
    for (int i = 1; i < 4; i++) {
        low = (Point){smaller(low.x, corners[i].x), smaller(low.y, corners[i].y)};
        high = (Point){larger(high.x, corners[i].x), larger(high.y, corners[i].y)};
    }
    double sum = 0, count = 0;
    for (int64_t y = larger(low.y, 0); y <= smaller(high.y, height - 1); y++) {
        for (int64_t x = larger(low.x, 0); x <= smaller(high.x, width - 1); x++) {
            bool is_inside = true;
            for (int i = 0; i < 4; i++) {
                Point edge = edge_from(corners, i);
                int64_t reach = larger(larger(edge.x, -edge.x), larger(edge.y, -edge.y));
                is_inside &= 2 * (edge.x * (y - corners[i].y) - edge.y * (x - corners[i].x)) + reach >= 0;
            }
            if (!is_inside) continue;
            sum += ((const float *)map.data)[y * width + x];
            count++;
        }
    }
    return sum / count;
}

static int by_row_and_column(const void *first, const void *second) {
    const Point *a = first, *b = second;
    return a->y != b->y ? (a->y > b->y) - (a->y < b->y) : (a->x > b->x) - (a->x < b->x);
}

/* The smallest rectangle around the outline, after that has moved out by `distance` to whole pixels. */
static Rectangle unclipped(const Point corners[4], double distance) {
    double normals[4][2];
    Point points[12], hull[24];
    for (int i = 0; i < 4; i++) {
        Point edge = edge_from(corners, i);
        normals[i][0] = (double)edge.y / sqrt(along(edge, edge));
        normals[i][1] = (double)-edge.x / sqrt(along(edge, edge));
    }
    for (int i = 0; i < 4; i++) {
        const double *before = normals[(i + 3) % 4], *after = normals[i];
        double between[2] = {(before[0] + after[0]) * sqrt(0.5), (before[1] + after[1]) * sqrt(0.5)};
        const double *ways[3] = {before, between, after};
        for (int k = 0; k < 3; k++)
            points[3 * i + k] = (Point){corners[i].x + (int64_t)rint(distance * ways[k][0]),
                                        corners[i].y + (int64_t)rint(distance * ways[k][1])};
    }
    qsort(points, 12, sizeof *points, by_row_and_column);
    return smallest_rectangle(hull, convex_hull(points, 12, hull));
}

Tensor step_find_regions(Workspace *work, Tensor probabilities, double pixel_threshold, double region_threshold,
                         double unclip_ratio) {
    REQUIRE(work, probabilities.rank == 2 && probabilities.type == TYPE_FLOAT32);
    size_t run_count = find_runs(probabilities, (float)pixel_threshold, NULL), found = 0;
    Run *runs = work_take(work, run_count, sizeof *runs);
    find_runs(probabilities, (float)pixel_threshold, runs);
    float *rows = work_take(work, connect_runs(runs, run_count), REGION_COLUMNS * sizeof *rows);
    Point *points = work_take(work, 2 * run_count, sizeof *points), *hull = work_take(work, 4 * run_count, sizeof *hull);
    for (size_t root = 0; root < run_count; root++) {
        if (runs[root].parent != root) continue;
        size_t count = 0, index = root;
        do {
            points[count++] = (Point){runs[index].first, runs[index].row};
            points[count++] = (Point){runs[index].last, runs[index].row};
            index = runs[index].next;
        } while (index);
        if (points[count - 1].y - points[0].y < MIN_CORE_SIDE || (count = convex_hull(points, count, hull)) < 3) continue;
        Rectangle box = smallest_rectangle(hull, count);
        double length = side_of(&box, 0), height = side_of(&box, 1), corners[8];
        double unit = sqrt(along(box.axis, box.axis));
        if (fmin(length, height) < MIN_CORE_SIDE * unit) continue;
        Point core[4];
        corners_of(&box, corners);
        for (int i = 0; i < 4; i++) core[i] = (Point){(int64_t)floor(corners[2 * i]), (int64_t)floor(corners[2 * i + 1])};
        double score = mean_inside(probabilities, core);
        if (!isfinite(score) || score < region_threshold) continue;
        box = unclipped(core, unclip_ratio * length * height / (2 * (length + height)) / unit);
        corners_of(&box, corners);
        float *row = rows + found++ * REGION_COLUMNS;
        for (int i = 0; i < 8; i++) row[i] = (float)corners[i];
        row[8] = (float)score;
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(found, REGION_COLUMNS));
}

/* Of the side from a corner to the next. */
static double squared_side(const float *row, int corner) {
    double x = (double)row[(2 * corner + 2) % 8] - row[2 * corner];
    double y = (double)row[(2 * corner + 3) % 8] - row[2 * corner + 1];
    return x * x + y * y;
}

Tensor step_restore_regions(Workspace *work, Tensor regions, Placement placement, Size picture_size) {
    REQUIRE(work, regions.rank == 2 && regions.shape[1] == REGION_COLUMNS && regions.type == TYPE_FLOAT32);
    double start[2] = {(double)placement.left, (double)placement.top};
    double placed[2] = {(double)placement.width, (double)placement.height};
    double size[2] = {(double)picture_size.width, (double)picture_size.height};
    float *rows = work_take(work, regions.shape[0], REGION_COLUMNS * sizeof *rows);
    size_t kept = 0;
    for (size_t index = 0; index < regions.shape[0]; index++) {
        const float *from = (const float *)regions.data + index * REGION_COLUMNS;
        float *row = rows + kept * REGION_COLUMNS;
        for (int i = 0; i < 8; i++) {
            double place = rint((from[i] - start[i % 2]) * size[i % 2] / placed[i % 2]);
            row[i] = place > 0 ? (float)fmin(place, size[i % 2] - 1) : 0;
        }
        row[8] = from[8];
        double length = fmax(squared_side(row, 0), squared_side(row, 2));
        double height = fmax(squared_side(row, 1), squared_side(row, 3));
        if (fmin(length, height) >= MIN_REGION_SIDE * MIN_REGION_SIDE) kept++;
    }
    return tensor_of(rows, TYPE_FLOAT32, SHAPE(kept, REGION_COLUMNS));
}

/* A stable insertion sort. It allocates nothing, and regions come almost in order. */
static void sort_by(const double *keys, size_t *order, size_t count) {
    for (size_t i = 1; i < count; i++) {
        size_t moved = order[i], at = i;
        for (; at && keys[order[at - 1]] > keys[moved]; at--) order[at] = order[at - 1];
        order[at] = moved;
    }
}

Tensor step_in_reading_order(Workspace *work, Tensor regions) {
    REQUIRE(work, regions.rank == 2 && regions.shape[1] == REGION_COLUMNS && regions.type == TYPE_FLOAT32);
    size_t count = regions.shape[0], *order = work_take(work, count, sizeof *order);
    const float *rows = regions.data;
    double x = 0, y = 0; /* The direction of the lines. */
    for (const float *row = rows; row < rows + count * REGION_COLUMNS; row += REGION_COLUMNS) {
        if (squared_side(row, 0) < squared_side(row, 3)) continue;
        x += (double)row[2] - row[0];
        y += (double)row[3] - row[1];
    }
    if (x <= 0) {
        x = 1;
        y = 0;
    }
    double *right = work_take(work, count, 3 * sizeof *right), *down = right + count, *heights = down + count;
    for (size_t i = 0; i < count; i++) {
        const float *row = rows + i * REGION_COLUMNS;
        double centre_x = ((double)row[0] + row[2] + row[4] + row[6]) / 4;
        double centre_y = ((double)row[1] + row[3] + row[5] + row[7]) / 4;
        right[i] = centre_x * x + centre_y * y;
        down[i] = centre_y * x - centre_x * y;
        heights[i] = fabs(((double)row[7] - row[1]) * x - ((double)row[6] - row[0]) * y);
        order[i] = i;
    }
    sort_by(down, order, count);
    for (size_t start = 0, end; start < count; start = end) {
        size_t first = order[start];
        for (end = start + 1; end < count; end++)
            if (2 * (down[order[end]] - down[first]) >= fmin(heights[order[end]], heights[first])) break;
        sort_by(right, order + start, end - start);
    }
    Tensor result = tensor_new(work, TYPE_FLOAT32, regions.rank, regions.shape);
    for (size_t i = 0; i < count; i++)
        memcpy((float *)result.data + i * REGION_COLUMNS, rows + order[i] * REGION_COLUMNS, REGION_COLUMNS * sizeof *rows);
    return result;
}
