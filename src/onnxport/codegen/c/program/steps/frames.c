#include "steps/frames.h"

#include <math.h>
#include <string.h>

#include "steps/frame_rows.h"

/* The sample of pixel x, y is byte `first + (x >> x_shift) * step` in row `y >> y_shift` of its plane. */
typedef struct { uint8_t plane, first, step, x_shift, y_shift; } Component;
typedef struct { char name[5]; bool is_yuv; Component components[3]; } Format;

static const Format FORMATS[] = {
    [ONNXPORT_NV12] = {"NV12", true, {{0, 0, 1, 0, 0}, {1, 0, 2, 1, 1}, {1, 1, 2, 1, 1}}},
    [ONNXPORT_NV21] = {"NV21", true, {{0, 0, 1, 0, 0}, {1, 1, 2, 1, 1}, {1, 0, 2, 1, 1}}},
    [ONNXPORT_I420] = {"I420", true, {{0, 0, 1, 0, 0}, {1, 0, 1, 1, 1}, {2, 0, 1, 1, 1}}},
    [ONNXPORT_YUYV] = {"YUYV", true, {{0, 0, 2, 0, 0}, {0, 1, 4, 1, 0}, {0, 3, 4, 1, 0}}},
    [ONNXPORT_RGB] = {"RGB", false, {{0, 0, 3, 0, 0}, {0, 1, 3, 0, 0}, {0, 2, 3, 0, 0}}},
    [ONNXPORT_BGR] = {"BGR", false, {{0, 2, 3, 0, 0}, {0, 1, 3, 0, 0}, {0, 0, 3, 0, 0}}},
    [ONNXPORT_RGBA] = {"RGBA", false, {{0, 0, 4, 0, 0}, {0, 1, 4, 0, 0}, {0, 2, 4, 0, 0}}},
    [ONNXPORT_GREY] = {"grey", false, {{0, 0, 1, 0, 0}, {0, 0, 1, 0, 0}, {0, 0, 1, 0, 0}}},
};

static size_t row_bytes(const onnxport_frame *frame, Component component) {
    return (size_t)(frame->width >> component.x_shift) * component.step;
}

static void require_sides(Workspace *work, const char *what, int width, int height) {
    if (width < 1 || height < 1 || width > LONGEST_FRAME_SIDE || height > LONGEST_FRAME_SIDE)
        work_fail(work, "The %s is %dx%d, and each side must be from 1 to %d.", what, width, height, LONGEST_FRAME_SIDE);
}

static bool is_fitted(const onnxport_frame *frame) { return frame->source_width || frame->source_height; }

Tensor frame_outline(Workspace *work, const onnxport_frame *frame) {
    if (frame->format < 1 || (size_t)frame->format >= COUNT(FORMATS))
        work_fail(work, "The frame has no known format. Set one, such as ONNXPORT_NV12.");
    const Format *format = &FORMATS[frame->format];
    if (format->is_yuv && (frame->color < ONNXPORT_BT601_LIMITED || frame->color > ONNXPORT_BT709_FULL))
        work_fail(work, "A %s frame needs its `color`, such as ONNXPORT_BT709_LIMITED.", format->name);
    require_sides(work, "frame", frame->width, frame->height);
    for (const Component *each = format->components; each < format->components + 3; each++) {
        size_t stride = frame->strides[each->plane];
        if ((frame->width & each->x_shift) || (frame->height & each->y_shift))
            work_fail(work, "The frame is %dx%d, and %s needs an even width%s.", frame->width, frame->height,
                      format->name, each->y_shift ? " and height" : "");
        if (!frame->planes[each->plane]) work_fail(work, "Plane %d of the %s frame is NULL.", each->plane, format->name);
        if (stride < row_bytes(frame, *each) || stride > SIZE_MAX / 4 / (size_t)frame->height)
            work_fail(work, "Plane %d of the frame has a stride of %zu, and a row of it has %zu bytes.", each->plane,
                      stride, row_bytes(frame, *each));
    }
    if (!is_fitted(frame)) return tensor_of(NULL, TYPE_UINT8, SHAPE(1, (size_t)frame->height, (size_t)frame->width, 3));
    require_sides(work, "frame's source", frame->source_width, frame->source_height);
    return tensor_of(NULL, TYPE_UINT8, SHAPE(1, (size_t)frame->source_height, (size_t)frame->source_width, 3));
}

Tensor frame_pixels(Workspace *work, const onnxport_frame *frame) {
    Size size = picture_size_of(work, frame_outline(work, frame));
    if (is_fitted(frame)) work_fail(work, "This model takes only whole pictures. Leave the frame's source size 0.");
    onnxport_placement whole = frame_placement(step_stretch_placement(size.height, size.width), size, 0);
    return frame_input(work, frame, whole, ORDER_RGB, frame_levels(work, ORDER_RGB), LAYOUT_NHWC, (InputRows){0});
}

onnxport_placement frame_placement(Placement placement, Size input, int pad_value) {
    return (onnxport_placement){(int)input.width, (int)input.height, (int)placement.left, (int)placement.top,
                                (int)placement.width, (int)placement.height, pad_value};
}

Tensor frame_levels(Workspace *work, Order order) {
    size_t channels = order == ORDER_GREY ? 1 : 3;
    Tensor levels = tensor_new(work, TYPE_UINT8, SHAPE(1, 1, 256, channels));
    for (size_t i = 0; i < 256 * channels; i++) ((uint8_t *)levels.data)[i] = (uint8_t)(i / channels);
    return levels;
}

/* From the shares of red and blue in the luma, which ITU-R BT.601 and BT.709 give. */
static YuvMatrix matrix_of(onnxport_color color) {
    bool is_709 = color == ONNXPORT_BT709_LIMITED || color == ONNXPORT_BT709_FULL;
    bool is_full = color == ONNXPORT_BT601_FULL || color == ONNXPORT_BT709_FULL;
    double red = is_709 ? 0.2126 : 0.299, blue = is_709 ? 0.0722 : 0.114, green = 1 - red - blue;
    double luma = YUV_ONE * (is_full ? 1 : 255.0 / 219), chroma = YUV_ONE * (is_full ? 2 : 2 * 255.0 / 224);
    return (YuvMatrix){
        .black = is_full ? 0 : 16,
        .luma = (uint16_t)rint(luma),
        .red_v = (uint16_t)rint(chroma * (1 - red)),
        .green_u = (uint16_t)rint(chroma * (1 - blue) * blue / green),
        .green_v = (uint16_t)rint(chroma * (1 - red) * red / green),
        .blue_u = (uint16_t)rint(chroma * (1 - blue)),
    };
}

/* The part of an axis of the input that the picture covers. */
static Span span_of(Workspace *work, int source, int start, int resized, int input) {
    int first = start > 0 ? start : 0, end = start + resized < input ? start + resized : input;
    REQUIRE(work, first < end);
    const Tap *taps = linear_taps(work, (size_t)source, (size_t)resized, false);
    return (Span){(size_t)first, (size_t)(end - first), taps + (first - start)};
}

/* Chooses the source columns to read: those to the left of each place, and then, if any has weight, those to the right. */
static void plan_columns(Workspace *work, const onnxport_frame *frame, RowPlan *plan) {
    Span columns = plan->columns;
    size_t padded = plan->padded = (columns.count + ROW_BLOCK - 1) / ROW_BLOCK * ROW_BLOCK;
    float *weights = work_take_zeros(work, padded, sizeof *weights);
    plan->column_weights = weights;
    plan->picked = padded;
    plan->columns_are_midway = true;
    for (size_t x = 0; x < columns.count; x++) {
        weights[x] = columns.taps[x].weight;
        if (weights[x] != 0) plan->picked = 2 * padded;
        if (weights[x] != 0.5f) plan->columns_are_midway = false;
    }
    for (size_t c = 0; c < 3; c++) {
        Component component = FORMATS[frame->format].components[c];
        uint32_t *offsets = work_take(work, 2 * padded, sizeof *offsets);
        for (size_t i = 0; i < plan->picked; i++) {
            size_t x = i < padded ? i : i - padded;
            const Tap *tap = &columns.taps[x < columns.count ? x : columns.count - 1];
            size_t column = i < padded ? tap->below : tap->above;
            offsets[i] = (uint32_t)(component.first + (column >> component.x_shift) * component.step);
        }
        plan->sources[c] = (Source){frame->planes[component.plane], frame->strides[component.plane], component.y_shift,
                                    picks_of(work, offsets, plan->picked, row_bytes(frame, component))};
    }
}

static bool changes_nothing(Tensor levels) {
    bool is_same = levels.type == TYPE_UINT8;
    for (size_t i = 0; is_same && i < 256 * levels.shape[3]; i++)
        is_same = ((const uint8_t *)levels.data)[i] == i / levels.shape[3];
    return is_same;
}

Tensor frame_input(Workspace *work, const onnxport_frame *frame, onnxport_placement placement, Order order, Tensor levels,
                   Layout layout, InputRows rows) {
    int wide = placement.input_width, high = placement.input_height;
    if (is_fitted(frame)) {
        if (frame->width != wide || frame->height != high)
            work_fail(work, "A frame with a source size must have the model's size, %dx%d.", wide, high);
        placement = (onnxport_placement){wide, high, 0, 0, wide, high, 0};
    }
    size_t width = (size_t)wide, height = (size_t)high, channels = levels.shape[3], size = type_size(levels.type);
    bool is_planar = layout == LAYOUT_NCHW;
    Tensor input = is_planar ? tensor_of(NULL, levels.type, SHAPE(1, channels, height, width))
                             : tensor_of(NULL, levels.type, SHAPE(1, height, width, channels));
    size_t bytes = width * size * (is_planar ? 1 : channels);
    if (!rows.data || is_planar || levels.type != TYPE_UINT8)
        rows = (InputRows){tensor_new(work, input.type, input.rank, input.shape).data, bytes, height};
    REQUIRE(work, rows.stride >= bytes && rows.count >= height);
    input.data = rows.data;

    RowPlan plan = {
        .is_yuv = FORMATS[frame->format].is_yuv,
        .matrix = matrix_of(frame->color),
        .size = {height, width},
        .pad_value = (uint8_t)placement.pad_value,
        .order = order,
        .levels = levels,
        .keeps_levels = changes_nothing(levels),
        .is_planar = is_planar,
        .target = rows,
    };
    plan.rows = span_of(work, frame->height, placement.top, placement.height, high);
    plan.columns = span_of(work, frame->width, placement.left, placement.width, wide);
    plan_columns(work, frame, &plan);
    write_rows(work, &plan);
    return input;
}
