/* Steps on point clouds, which are [points, columns] and start with x, y and z.

   Points are sorted into cells as spconv does it: the first points and the first voxels are kept. `low` and `size`
   are x, y, z. `grid` and the cells are z, y, x. `columns` are those of a point that the model takes. */
#ifndef STEPS_POINTS_H
#define STEPS_POINTS_H

#include "tensor.h"

typedef enum { AXES_ZYX, AXES_XYZ } Axes;
enum {
    FEATURES_XYZ, FEATURES_OTHER_COLUMNS, FEATURES_XYZ_MEAN, FEATURES_XYZ_CENTRE, FEATURES_NORM_XYZ,
    FEATURES_NORM_XYZ_CENTRE
};

void step_voxelize(Workspace *work, Tensor cloud, Numbers low, Numbers size, Numbers grid, Numbers columns,
                   size_t max_points, size_t max_voxels, Tensor *means, Tensor *cells);
Tensor step_voxel_features(Tensor means);
/* The batch index, then the cell. */
Tensor step_voxel_coords(Workspace *work, Tensor cells, Axes order);
/* `pillars` becomes [pillars, max_points, features], with zeros in the free slots. */
void step_make_pillars(Workspace *work, Tensor cloud, Numbers low, Numbers size, Numbers grid, Numbers columns,
                       size_t max_points, size_t max_voxels, Numbers features, Numbers first_centre,
                       Numbers centre_step, Tensor *pillars, Tensor *cells);
Tensor step_pillar_features(Tensor pillars);
/* [1, rows, per_row * points, features]. */
Tensor step_pad_pillars(Workspace *work, Tensor pillars, size_t rows, size_t per_row);
/* From [1, channels, rows, pillars of a row] to [1, y, x, channels]. Pillars beyond the cells are padding. */
Tensor step_scatter_pillars(Workspace *work, Tensor encoded, Tensor cells, size_t height, size_t width);

#endif
