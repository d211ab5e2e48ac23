#include "steps/points.h"

#include <math.h>
#include <string.h>

typedef struct {
    size_t count, capacity;
    int32_t *cells;       /* [voxel, 3] */
    size_t *sizes;        /* How many points each voxel has. */
    const float **points; /* [voxel, max_points], as rows of the cloud. */
} Voxels;

/* In float32, which decides the cell of a point on a border. */
static bool locate(const float *point, Numbers low, Numbers size, Numbers grid, Numbers columns, int32_t *cell) {
    for (size_t axis = 0; axis < 3; axis++) {
        float place = floorf((point[axis] - (float)low.at[axis]) / (float)size.at[axis]);
        if (!(place >= 0 && place < grid.at[2 - axis])) return false;
        cell[2 - axis] = (int32_t)place;
    }
    for (size_t k = 0; k < columns.count; k++)
        if (!isfinite(point[(size_t)columns.at[k]])) return false;
    return true;
}

static Voxels group_points(Workspace *work, Tensor cloud, Numbers low, Numbers size, Numbers grid, Numbers columns,
                           size_t max_points, size_t max_voxels) {
    REQUIRE(work, cloud.rank == 2 && cloud.shape[1] >= 3);
    for (size_t k = 0; k < columns.count; k++) REQUIRE(work, columns.at[k] < cloud.shape[1]);
    const float *point = tensor_as(work, cloud, TYPE_FLOAT32).data;
    Voxels voxels = {.capacity = (size_t)fmin((double)max_voxels, grid.at[0] * grid.at[1] * grid.at[2])};
    voxels.cells = work_take(work, voxels.capacity, 3 * sizeof *voxels.cells);
    voxels.sizes = work_take_zeros(work, voxels.capacity, sizeof *voxels.sizes);
    voxels.points = work_take(work, voxels.capacity, max_points * sizeof *voxels.points);

    /* A hash table from a cell to its voxel's number plus one. It is never more than half full. */
    size_t slots = 2;
    while (slots < 2 * voxels.capacity) slots *= 2;
    size_t *table = work_take_zeros(work, slots, sizeof *table);
    for (size_t i = 0; i < cloud.shape[0]; i++, point += cloud.shape[1]) {
        int32_t cell[3];
        if (!locate(point, low, size, grid, columns, cell)) continue;
        uint64_t key = (uint64_t)cell[0] << 32 | (uint64_t)cell[1] << 16 | (uint64_t)cell[2];
        size_t slot = (size_t)(key * UINT64_C(0x9e3779b97f4a7c15) >> 35) & (slots - 1);
        while (table[slot] && memcmp(voxels.cells + 3 * (table[slot] - 1), cell, sizeof cell))
            slot = (slot + 1) & (slots - 1);
        if (!table[slot]) {
            if (voxels.count == voxels.capacity) continue;
            memcpy(voxels.cells + 3 * voxels.count, cell, sizeof cell);
            table[slot] = ++voxels.count;
        }
        size_t voxel = table[slot] - 1;
        if (voxels.sizes[voxel] < max_points) voxels.points[voxel * max_points + voxels.sizes[voxel]++] = point;
    }
    return voxels;
}

static float mean_of(const float **points, size_t count, double column) {
    float sum = 0;
    for (size_t i = 0; i < count; i++) sum += points[i][(size_t)column];
    return sum / (float)count;
}

void step_voxelize(Workspace *work, Tensor cloud, Numbers low, Numbers size, Numbers grid, Numbers columns,
                   size_t max_points, size_t max_voxels, Tensor *means, Tensor *cells) {
    Voxels voxels = group_points(work, cloud, low, size, grid, columns, max_points, max_voxels);
    float *to = work_take(work, voxels.capacity, columns.count * sizeof *to);
    *means = tensor_of(to, TYPE_FLOAT32, SHAPE(voxels.count, columns.count));
    *cells = tensor_of(voxels.cells, TYPE_INT32, SHAPE(voxels.count, 3));
    for (size_t voxel = 0; voxel < voxels.count; voxel++)
        for (size_t k = 0; k < columns.count; k++)
            *to++ = mean_of(voxels.points + voxel * max_points, voxels.sizes[voxel], columns.at[k]);
}

Tensor step_voxel_features(Tensor means) { return means; }

Tensor step_voxel_coords(Workspace *work, Tensor cells, Axes order) {
    Tensor result = tensor_new(work, TYPE_INT32, SHAPE(cells.shape[0], 4));
    const int32_t *from = cells.data;
    int32_t *to = result.data;
    for (size_t i = 0; i < cells.shape[0]; i++, from += 3) {
        *to++ = 0;
        for (size_t axis = 0; axis < 3; axis++) *to++ = from[order == AXES_ZYX ? axis : 2 - axis];
    }
    return result;
}

static size_t width_of(int feature, Numbers columns) {
    if (feature == FEATURES_OTHER_COLUMNS) return columns.count - 3;
    return feature == FEATURES_NORM_XYZ || feature == FEATURES_NORM_XYZ_CENTRE ? 1 : 3;
}

static void set_feature(float *to, int feature, const float *point, Numbers columns, const float *mean,
                        const float *centre) {
    float xyz[3];
    for (size_t k = 0; k < 3; k++) {
        xyz[k] = point[(size_t)columns.at[k]];
        if (feature == FEATURES_XYZ_MEAN) xyz[k] -= mean[k];
        if (feature == FEATURES_XYZ_CENTRE || feature == FEATURES_NORM_XYZ_CENTRE) xyz[k] -= centre[k];
    }
    if (feature == FEATURES_OTHER_COLUMNS)
        for (size_t k = 3; k < columns.count; k++) to[k - 3] = point[(size_t)columns.at[k]];
    else if (width_of(feature, columns) == 1)
        *to = sqrtf(xyz[0] * xyz[0] + xyz[1] * xyz[1] + xyz[2] * xyz[2]);
    else
        memcpy(to, xyz, sizeof xyz);
}

void step_make_pillars(Workspace *work, Tensor cloud, Numbers low, Numbers size, Numbers grid, Numbers columns,
                       size_t max_points, size_t max_voxels, Numbers features, Numbers first_centre,
                       Numbers centre_step, Tensor *pillars, Tensor *cells) {
    REQUIRE(work, columns.count >= 3);
    Voxels voxels = group_points(work, cloud, low, size, grid, columns, max_points, max_voxels);
    size_t width = 0;
    for (size_t f = 0; f < features.count; f++) width += width_of((int)features.at[f], columns);
    float *all = work_take(work, voxels.capacity, max_points * width * sizeof *all);
    *pillars = tensor_of(all, TYPE_FLOAT32, SHAPE(voxels.count, max_points, width));
    *cells = tensor_of(voxels.cells, TYPE_INT32, SHAPE(voxels.count, 3));
    memset(all, 0, tensor_bytes(*pillars));
    for (size_t voxel = 0; voxel < voxels.count; voxel++) {
        const float **points = voxels.points + voxel * max_points;
        float mean[3], centre[3], *to = all + voxel * max_points * width;
        for (size_t k = 0; k < 3; k++) {
            mean[k] = mean_of(points, voxels.sizes[voxel], columns.at[k]);
            centre[k] = (float)voxels.cells[3 * voxel + 2 - k] * (float)centre_step.at[k] + (float)first_centre.at[k];
        }
        for (size_t i = 0; i < voxels.sizes[voxel]; i++)
            for (size_t f = 0; f < features.count; to += width_of((int)features.at[f++], columns))
                set_feature(to, (int)features.at[f], points[i], columns, mean, centre);
    }
}

Tensor step_pillar_features(Tensor pillars) { return pillars; }

Tensor step_pad_pillars(Workspace *work, Tensor pillars, size_t rows, size_t per_row) {
    REQUIRE(work, pillars.rank == 3 && pillars.shape[0] <= rows * per_row);
    Tensor result = tensor_new(work, pillars.type, SHAPE(1, rows, per_row * pillars.shape[1], pillars.shape[2]));
    memcpy(memset(result.data, 0, tensor_bytes(result)), pillars.data, tensor_bytes(pillars));
    return result;
}

Tensor step_scatter_pillars(Workspace *work, Tensor encoded, Tensor cells, size_t height, size_t width) {
    REQUIRE(work, encoded.rank == 4 && encoded.shape[0] == 1 && cells.shape[0] <= encoded.shape[2] * encoded.shape[3]);
    size_t channels = encoded.shape[1], pillars = encoded.shape[2] * encoded.shape[3];
    const float *from = tensor_as(work, encoded, TYPE_FLOAT32).data;
    const int32_t *cell = cells.data;
    float *canvas = work_take_zeros(work, height * width, channels * sizeof *canvas);
    for (size_t i = 0; i < cells.shape[0]; i++, cell += 3) {
        size_t y = (size_t)cell[1], x = (size_t)cell[2];
        REQUIRE(work, y < height && x < width);
        for (size_t c = 0; c < channels; c++) canvas[(y * width + x) * channels + c] = from[c * pillars + i];
    }
    return tensor_of(canvas, TYPE_FLOAT32, SHAPE(1, height, width, channels));
}
