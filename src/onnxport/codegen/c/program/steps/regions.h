/* From a picture, [1, H, W, 3], and one row of a detector's answer to the uint8 pixels that the next stage takes. */
#ifndef STEPS_REGIONS_H
#define STEPS_REGIONS_H

#include "steps/image.h"

Tensor step_crop_box(Workspace *work, Tensor pixels, Tensor region);
Tensor step_align_face(Workspace *work, Tensor pixels, Tensor region, size_t height, size_t width);
Tensor step_straighten(Workspace *work, Tensor pixels, Tensor region, bool turns_tall);

#endif
