/* The pass over a frame, on its own:

       frames compare COUNT                              random cases against the steps; prints those that differ
       frames convert FORMAT COLOR WIDTH HEIGHT STRIDE   from a frame on standard input to its RGB pixels */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "steps/frames.h"

static Workspace work;
static uint32_t state = 1;

static size_t below(size_t limit) { return ((state = state * 1664525u + 1013904223u) >> 8) % limit; }

/* Each plane ends with the last byte of its last row, so a sanitiser sees any read past it. */
static onnxport_frame random_frame(size_t width, size_t height) {
    static const size_t pixel_bytes[] = {0, 1, 1, 1, 2, 3, 3, 4, 1};
    onnxport_frame frame = {.format = (onnxport_format)(1 + below(8))};
    frame.color = (onnxport_color)(1 + below(4));
    if (frame.format <= ONNXPORT_YUYV) width += width % 2;
    if (frame.format <= ONNXPORT_I420) height += height % 2;
    frame.width = (int)width;
    frame.height = (int)height;
    for (int plane = 0; plane < (frame.format == ONNXPORT_I420 ? 3 : frame.format < ONNXPORT_I420 ? 2 : 1); plane++) {
        size_t row = plane && frame.format == ONNXPORT_I420 ? width / 2 : width * pixel_bytes[frame.format];
        frame.strides[plane] = row + (below(2) ? below(40) : 0);
        size_t count = frame.strides[plane] * ((plane ? height / 2 : height) - 1) + row;
        uint8_t *bytes = malloc(count);
        for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)below(256);
        frame.planes[plane] = bytes;
    }
    return frame;
}

static Tensor on_values(Tensor values, size_t form) {
    static const Type types[] = {TYPE_UINT8, TYPE_FLOAT32, TYPE_FLOAT16, TYPE_FLOAT64, TYPE_INT8};
    if (form % 2 && values.shape[3] == 3) values = step_normalize(&work, values, NUMBERS(9, 110, 140), NUMBERS(1, 6, .7));
    else if (form % 2) values = step_normalize(&work, values, NUMBERS(127.5), NUMBERS(128));
    return step_convert(&work, values, types[form / 2]);
}

static bool agrees(size_t number) {
    Size input = {1 + below(24), 1 + below(80)};
    /* Enlarged, reduced by a whole factor, and reduced by so much that single bytes are picked. */
    size_t factor = 1 + below(4), width = number % 3 ? 1 + below(number % 3 == 1 ? 150 : 900) : input.width * factor;
    onnxport_frame frame = random_frame(width, number % 3 ? 1 + below(40) : input.height * factor);
    Tensor pixels = frame_pixels(&work, &frame), outline = frame_outline(&work, &frame);
    size_t fit = below(4), form = below(2) ? below(10) : 0;
    int pad_value = (int)below(256);
    Order order = (Order)below(3);
    Layout layout = (Layout)below(2);
    Placement placement = fit == 0   ? step_stretch_placement(input.height, input.width)
                          : fit == 1 ? step_crop_placement(&work, outline, input.height, input.width)
                                     : step_letterbox_placement(&work, outline, input.height, input.width, fit == 2);
    Tensor expected = step_letterbox(&work, pixels, placement, input.height, input.width, pad_value);
    expected = on_values(step_order_channels(&work, expected, order), form);
    if (layout == LAYOUT_NCHW) expected = step_to_layout(&work, expected, layout);
    Tensor found = frame_input(&work, &frame, frame_placement(placement, input, pad_value), order,
                               on_values(frame_levels(&work, order), form), layout, (InputRows){0});
    for (int plane = 0; plane < 3; plane++) free((void *)frame.planes[plane]);
    return found.type == expected.type && !memcmp(found.shape, expected.shape, 4 * sizeof(size_t)) &&
           !memcmp(found.data, expected.data, tensor_bytes(found));
}

static void act(void *argument) {
    char **arguments = argument;
    if (!strcmp(arguments[1], "compare")) {
        size_t number = 0;
        for (; number < (size_t)atoi(arguments[2]); number++) {
            if (!agrees(number)) printf("Case %zu differs.\n", number);
            work_free(&work); /* A buffer that is left from a larger case would hide an overrun. */
        }
        printf("%zu cases\n", number);
        return;
    }
    int width = atoi(arguments[4]), height = atoi(arguments[5]), stride = atoi(arguments[6]);
    size_t most = 2 * (size_t)stride * (size_t)height;
    void *bytes = work_take(&work, most, 1);
    REQUIRE(&work, fread(bytes, 1, most, stdin) > 0);
    onnxport_frame frame = onnxport_frame_of((onnxport_format)atoi(arguments[2]), (onnxport_color)atoi(arguments[3]), bytes,
                                             width, height, (size_t)stride);
    Tensor pixels = frame_pixels(&work, &frame);
    fwrite(pixels.data, 1, tensor_bytes(pixels), stdout);
}

int main(int count, char **arguments) {
    bool has_worked = count > 2 && work_try(&work, act, arguments);
    fputs(work.error, stderr);
    work_free(&work);
    return !has_worked;
}
