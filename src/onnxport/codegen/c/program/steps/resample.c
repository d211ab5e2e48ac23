#include "steps/resample.h"

#include <math.h>

#include "steps/image.h"

#define PI 3.14159265358979323846
#define ONE (1 << 22) /* Weights are whole numbers, in these units. */

static double sinc(double x) { return x == 0 ? 1 : sin(PI * x) / (PI * x); }

static double radius_of(Kernel kernel) {
    return kernel == KERNEL_LANCZOS ? 3 : kernel == KERNEL_BICUBIC ? 2 : kernel == KERNEL_BOX ? 0.5 : 1;
}

static double kernel_at(Kernel kernel, double x) {
    if (kernel == KERNEL_BOX) return x > -0.5 && x <= 0.5;
    x = fabs(x);
    if (x >= radius_of(kernel)) return 0;
    switch (kernel) {
    case KERNEL_HAMMING: return x == 0 ? 1 : sinc(x) * (0.54f + 0.46f * cos(PI * x));
    case KERNEL_BICUBIC: return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);
    case KERNEL_LANCZOS: return sinc(x) * sinc(x / 3);
    default: return 1 - x;
    }
}

/* The weights of the places from `*first` on, for the new place around `center`. Returns how many there are. */
static size_t weights_at(Kernel kernel, double center, double scale, size_t length, size_t *first, int32_t *weights) {
    if (kernel == KERNEL_NEAREST) {
        *first = (size_t)fmin(center, (double)length - 1);
        weights[0] = ONE;
        return 1;
    }
    double stretch = fmax(scale, 1), reach = radius_of(kernel) * stretch, total = 0;
    *first = (size_t)fmax(center - reach + 0.5, 0);
    size_t count = (size_t)fmin(center + reach + 0.5, (double)length) - *first;
    for (size_t i = 0; i < count; i++) total += kernel_at(kernel, ((*first + i) - center + 0.5) * (1 / stretch));
    for (size_t i = 0; i < count; i++) {
        double weight = kernel_at(kernel, ((*first + i) - center + 0.5) * (1 / stretch));
        weights[i] = (int32_t)round(weight / (total == 0 ? 1 : total) * ONE);
    }
    return count;
}

static Tensor resample_axis(Workspace *work, Tensor pixels, int axis, size_t size, Kernel kernel) {
    Along along = tensor_along(work, pixels, axis);
    if (along.length == size) return pixels;
    const uint8_t *from = pixels.data;
    pixels.shape[axis] = size;
    Tensor result = tensor_new(work, TYPE_UINT8, pixels.rank, pixels.shape);
    int32_t *weights = work_take(work, along.length, sizeof *weights);
    double scale = (double)along.length / (double)size, summed = scale / 2;
    for (size_t place = 0; place < size; place++, summed += scale) {
        /* For the nearest pixel, Pillow adds up its steps, and their rounding decides between two that are as near. */
        double center = kernel == KERNEL_NEAREST ? summed : ((double)place + 0.5) * scale;
        size_t first, count = weights_at(kernel, center, scale, along.length, &first, weights);
        for (size_t outer = 0; outer < along.outer; outer++) {
            const uint8_t *start = from + (outer * along.length + first) * along.inner;
            uint8_t *to = (uint8_t *)result.data + (outer * size + place) * along.inner;
            for (size_t i = 0; i < along.inner; i++) {
                int64_t sum = ONE / 2;
                for (size_t k = 0; k < count; k++) sum += (int64_t)weights[k] * start[k * along.inner + i];
                to[i] = sum < 0 ? 0 : sum / ONE > 255 ? 255 : (uint8_t)(sum / ONE);
            }
        }
    }
    return result;
}

static Tensor resample(Workspace *work, Tensor pixels, Size size, Kernel kernel) {
    /* It rounds between the two passes, so their order shows. This is that of Pillow 13. */
    long fewer_rows = (long)pixels.shape[1] - (long)size.height, fewer_columns = (long)pixels.shape[2] - (long)size.width;
    if (fewer_rows > 0 && fewer_rows > 2 * fewer_columns) pixels = resample_axis(work, pixels, 1, size.height, kernel);
    return resample_axis(work, resample_axis(work, pixels, 2, size.width, kernel), 1, size.height, kernel);
}

static size_t margin(size_t spare, Rounding rounding) {
    return rounding == ROUNDING_EVEN ? (size_t)rint((double)spare / 2) : spare / 2;
}

Tensor step_resample_and_crop(Workspace *work, Tensor pixels, size_t height, size_t width, Numbers resized,
                              Kernel kernel, Rounding crop_rounding) {
    Size own = picture_size_of(work, pixels);
    if (pixels.type != TYPE_UINT8 && own.height == height && own.width == width) return pixels;
    double shorter = fmin((double)own.height, (double)own.width), side = resized.at[0];
    Size size = {(size_t)(side * (double)own.height / shorter), (size_t)(side * (double)own.width / shorter)};
    if (resized.count == 2) size = (Size){(size_t)resized.at[0], (size_t)resized.at[1]};
    REQUIRE(work, size.height >= height && size.width >= width);
    pixels = resample(work, whole_pixels(work, pixels), size, kernel);
    size_t top = margin(size.height - height, crop_rounding), left = margin(size.width - width, crop_rounding);
    return crop_pixels(work, pixels, top, left, (Size){height, width});
}

Tensor step_resample_within(Workspace *work, Tensor pixels, size_t shorter, size_t longer, Kernel kernel) {
    Size own = picture_size_of(work, pixels);
    if (pixels.type != TYPE_UINT8) return pixels;
    double low = fmin((double)own.height, (double)own.width), high = fmax((double)own.height, (double)own.width);
    double exact = high / low * (double)shorter > (double)longer ? (double)longer * low / high : (double)shorter;
    if (rint(exact) == low) return pixels;
    size_t small = (size_t)fmax(rint(exact), 1), large = (size_t)(exact * high / low);
    return resample(work, pixels, own.width < own.height ? (Size){large, small} : (Size){small, large}, kernel);
}
