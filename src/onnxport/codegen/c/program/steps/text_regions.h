/* From a text detector's map to regions: rows of four corners, clockwise from the top left, and a score. */
#ifndef STEPS_TEXT_REGIONS_H
#define STEPS_TEXT_REGIONS_H

#include "steps/image.h"

Tensor step_resize_to_multiple(Workspace *work, Tensor pixels, size_t shorter, size_t longer, size_t multiple);
Tensor step_text_map(Workspace *work, Tensor output, bool logits);
Placement step_whole_map(Tensor probabilities);
Tensor step_find_regions(Workspace *work, Tensor probabilities, double pixel_threshold, double region_threshold,
                         double unclip_ratio);
Tensor step_restore_regions(Workspace *work, Tensor regions, Placement placement, Size picture_size);
Tensor step_in_reading_order(Workspace *work, Tensor regions);

#endif
