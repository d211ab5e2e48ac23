/* Resizing with antialiased filters. It rounds as Pillow does, with which transformers and timm train. */
#ifndef STEPS_RESAMPLE_H
#define STEPS_RESAMPLE_H

#include "tensor.h"

typedef enum { KERNEL_NEAREST, KERNEL_BOX, KERNEL_BILINEAR, KERNEL_HAMMING, KERNEL_BICUBIC, KERNEL_LANCZOS } Kernel;
typedef enum { ROUNDING_DOWN, ROUNDING_EVEN } Rounding;

/* `resized` is the size before the crop: that of the shorter side, or the height and the width. */
Tensor step_resample_and_crop(Workspace *work, Tensor pixels, size_t height, size_t width, Numbers resized,
                              Kernel kernel, Rounding crop_rounding);
Tensor step_resample_within(Workspace *work, Tensor pixels, size_t shorter, size_t longer, Kernel kernel);

#endif
