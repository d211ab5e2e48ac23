/* Steps on pictures. They start from RGB pixels, [N, H, W, 3] on the 0-255 scale. */
#ifndef STEPS_IMAGE_H
#define STEPS_IMAGE_H

#include "steps/arrays.h"

/* Where the resized picture lies in the model's input. After a crop, its top left corner is outside. */
typedef struct { long top, left; size_t height, width; } Placement;
typedef enum { ORDER_RGB, ORDER_BGR, ORDER_GREY } Order;

/* One place of a resized axis, between two of the original. It is linear without antialiasing, as in OpenCV. */
typedef struct { size_t below, above; float weight; } Tap;
Tap *linear_taps(Workspace *work, size_t length, size_t size, bool align_corners);
static inline float mix(float below, float above, float weight) { return below * (1 - weight) + above * weight; }

Size picture_size_of(Workspace *work, Tensor pixels);
Tensor crop_pixels(Workspace *work, Tensor pixels, size_t top, size_t left, Size size);
/* Rounded to the nearest of 0 to 255. */
Tensor whole_pixels(Workspace *work, Tensor pixels);

Placement step_stretch_placement(size_t height, size_t width);
Placement step_letterbox_placement(Workspace *work, Tensor pixels, size_t height, size_t width, bool centered);
Placement step_crop_placement(Workspace *work, Tensor pixels, size_t height, size_t width);
Tensor step_resize(Workspace *work, Tensor pixels, size_t height, size_t width);
Tensor step_letterbox(Workspace *work, Tensor pixels, Placement placement, size_t height, size_t width, int pad_value);
Tensor step_center_crop(Workspace *work, Tensor pixels, size_t height, size_t width);
Tensor step_order_channels(Workspace *work, Tensor pixels, Order order);
Tensor step_normalize(Workspace *work, Tensor pixels, Numbers mean, Numbers std);
/* The way back from a stored sample, for a device that normalises by itself. */
Tensor step_restore_pixels(Workspace *work, Tensor tensor, Numbers mean, Numbers std, Layout layout);

#endif
