#include "steps/image.h"

#include <math.h>
#include <string.h>

Tap *linear_taps(Workspace *work, size_t length, size_t size, bool align_corners) {
    REQUIRE(work, length > 0);
    Tap *taps = work_take(work, size, sizeof *taps);
    double last = (double)length - 1, step = size > 1 ? last / (double)(size - 1) : 0;
    for (size_t i = 0; i < size; i++) {
        double position = align_corners ? (double)i * step : ((double)i + 0.5) * (double)length / (double)size - 0.5;
        position = fmin(fmax(position, 0), last);
        size_t below = (size_t)position;
        taps[i] = (Tap){below, below + 1 < length && length != size ? below + 1 : below, (float)(position - below)};
    }
    return taps;
}

Size picture_size_of(Workspace *work, Tensor pixels) {
    REQUIRE(work, pixels.rank == 4 && tensor_count(pixels) > 0);
    return (Size){pixels.shape[1], pixels.shape[2]};
}

Tensor crop_pixels(Workspace *work, Tensor pixels, size_t top, size_t left, Size size) {
    Size own = picture_size_of(work, pixels);
    REQUIRE(work, top + size.height <= own.height && left + size.width <= own.width);
    Tensor result = tensor_new(work, pixels.type, SHAPE(pixels.shape[0], size.height, size.width, pixels.shape[3]));
    size_t pixel = pixels.shape[3] * type_size(pixels.type), row = size.width * pixel;
    for (size_t y = 0; y < pixels.shape[0] * size.height; y++) {
        size_t from = (y / size.height * own.height + top + y % size.height) * own.width + left;
        memcpy((char *)result.data + y * row, (char *)pixels.data + from * pixel, row);
    }
    return result;
}

Tensor whole_pixels(Workspace *work, Tensor pixels) {
    if (pixels.type == TYPE_UINT8) return pixels;
    Tensor result = tensor_new(work, TYPE_UINT8, pixels.rank, pixels.shape);
    for (size_t i = 0, count = tensor_count(pixels); i < count; i++)
        tensor_set(&result, i, rint(tensor_get(&pixels, i)));
    return result;
}

Placement step_stretch_placement(size_t height, size_t width) { return (Placement){0, 0, height, width}; }

static size_t scaled(size_t side, double factor) { return (size_t)fmax(1, rint((double)side * factor)); }

Placement step_letterbox_placement(Workspace *work, Tensor pixels, size_t height, size_t width, bool centered) {
    Size own = picture_size_of(work, pixels);
    double factor = fmin((double)height / (double)own.height, (double)width / (double)own.width);
    size_t high = scaled(own.height, factor), wide = scaled(own.width, factor);
    return (Placement){centered ? (long)(height - high) / 2 : 0, centered ? (long)(width - wide) / 2 : 0, high, wide};
}

Placement step_crop_placement(Workspace *work, Tensor pixels, size_t height, size_t width) {
    Size own = picture_size_of(work, pixels);
    double factor = fmax((double)height / (double)own.height, (double)width / (double)own.width);
    size_t high = scaled(own.height, factor), wide = scaled(own.width, factor);
    return (Placement){-((long)(high - height) / 2), -((long)(wide - width) / 2), high, wide};
}

static inline float pixel_at(const Tensor *pixels, size_t index) {
    return pixels->type == TYPE_UINT8 ? ((const uint8_t *)pixels->data)[index] : ((const float *)pixels->data)[index];
}

static inline void set_pixel(Tensor *pixels, size_t index, float value) {
    if (pixels->type == TYPE_UINT8) ((uint8_t *)pixels->data)[index] = (uint8_t)lrintf(value);
    else ((float *)pixels->data)[index] = value;
}

/* Pixels are uint8, or floats where a step before has made fractions. */
static Tensor as_pixels(Workspace *work, Tensor pixels) {
    return pixels.type == TYPE_UINT8 ? pixels : tensor_as(work, pixels, TYPE_FLOAT32);
}

/* Every way to fit a picture is this one, with its own placement. */
Tensor step_letterbox(Workspace *work, Tensor pixels, Placement placement, size_t height, size_t width, int pad_value) {
    Size own = picture_size_of(work, pixels);
    size_t channels = pixels.shape[3], at = 0;
    pixels = as_pixels(work, pixels);
    Tensor result = tensor_new(work, pixels.type, SHAPE(pixels.shape[0], height, width, channels));
    const Tap *rows = linear_taps(work, own.height, placement.height, false);
    const Tap *columns = linear_taps(work, own.width, placement.width, false);
    float *line = work_take(work, own.width * channels, sizeof *line);
    for (size_t n = 0; n < pixels.shape[0]; n++) {
        for (size_t y = 0; y < height; y++) {
            size_t row = (size_t)((long)y - placement.top); /* Above the picture, this wraps around to a large one. */
            if (row < placement.height) {
                size_t below = (n * own.height + rows[row].below) * own.width * channels;
                size_t above = (n * own.height + rows[row].above) * own.width * channels;
                for (size_t i = 0; i < own.width * channels; i++)
                    line[i] = mix(pixel_at(&pixels, below + i), pixel_at(&pixels, above + i), rows[row].weight);
            }
            for (size_t x = 0; x < width; x++) {
                size_t column = (size_t)((long)x - placement.left);
                const Tap *tap = row < placement.height && column < placement.width ? &columns[column] : NULL;
                for (size_t c = 0; c < channels; c++) {
                    float value = (float)pad_value;
                    if (tap) value = mix(line[tap->below * channels + c], line[tap->above * channels + c], tap->weight);
                    set_pixel(&result, at++, value);
                }
            }
        }
    }
    return result;
}

Tensor step_resize(Workspace *work, Tensor pixels, size_t height, size_t width) {
    Size own = picture_size_of(work, pixels);
    if (own.height == height && own.width == width) return pixels;
    return step_letterbox(work, pixels, step_stretch_placement(height, width), height, width, 0);
}

Tensor step_center_crop(Workspace *work, Tensor pixels, size_t height, size_t width) {
    return step_letterbox(work, pixels, step_crop_placement(work, pixels, height, width), height, width, 0);
}

Tensor step_order_channels(Workspace *work, Tensor pixels, Order order) {
    Size own = picture_size_of(work, pixels);
    if (order == ORDER_RGB || pixels.shape[3] == 1) return pixels;
    REQUIRE(work, pixels.shape[3] == 3);
    pixels = as_pixels(work, pixels);
    size_t channels = order == ORDER_GREY ? 1 : 3;
    Tensor result = tensor_new(work, pixels.type, SHAPE(pixels.shape[0], own.height, own.width, channels));
    for (size_t i = 0, count = tensor_count(pixels); i < count; i += 3) {
        float red = pixel_at(&pixels, i), green = pixel_at(&pixels, i + 1), blue = pixel_at(&pixels, i + 2);
        if (order == ORDER_GREY) {
            set_pixel(&result, i / 3, red * 0.299f + green * 0.587f + blue * 0.114f);
        } else {
            set_pixel(&result, i, blue);
            set_pixel(&result, i + 1, green);
            set_pixel(&result, i + 2, red);
        }
    }
    return result;
}

Tensor step_normalize(Workspace *work, Tensor pixels, Numbers mean, Numbers std) {
    size_t channels = tensor_along(work, pixels, -1).length, count = tensor_count(pixels);
    REQUIRE(work, (mean.count == 1 || mean.count == channels) && (std.count == 1 || std.count == channels));
    pixels = as_pixels(work, pixels);
    Tensor result = tensor_new(work, TYPE_FLOAT32, pixels.rank, pixels.shape);
    float *to = result.data;
    for (size_t c = 0; c < channels; c++) {
        double offset = mean.at[c % mean.count], divisor = std.at[c % std.count];
        for (size_t i = c; i < count; i += channels) to[i] = (float)((pixel_at(&pixels, i) - offset) / divisor);
    }
    return result;
}

Tensor step_restore_pixels(Workspace *work, Tensor tensor, Numbers mean, Numbers std, Layout layout) {
    if (layout == LAYOUT_NCHW) tensor = step_to_layout(work, tensor, LAYOUT_NHWC);
    Tensor result = tensor_new(work, TYPE_UINT8, tensor.rank, tensor.shape);
    for (size_t i = 0, count = tensor_count(tensor); i < count; i++)
        tensor_set(&result, i, rint(tensor_get(&tensor, i) * std.at[i % std.count] + mean.at[i % mean.count]));
    return result;
}
