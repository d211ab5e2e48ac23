#include "steps/masks.h"

#include <math.h>
#include <string.h>

/* `pitch` is the distance between two rows of `from`. */
static void resize_plane(Workspace *work, const float *from, Size own, size_t pitch, float *to, Size size, bool align) {
    size_t mark = work->used;
    const Tap *rows = linear_taps(work, own.height, size.height, align);
    const Tap *columns = linear_taps(work, own.width, size.width, align);
    for (size_t y = 0; y < size.height; y++) {
        const float *below = from + rows[y].below * pitch, *above = from + rows[y].above * pitch;
        for (const Tap *x = columns; x < columns + size.width; x++)
            *to++ = mix(mix(below[x->below], below[x->above], x->weight),
                        mix(above[x->below], above[x->above], x->weight), rows[y].weight);
    }
    work->used = mark;
}

Tensor step_resize_logits(Workspace *work, Tensor logits, Size size, bool align_corners) {
    REQUIRE(work, logits.rank == 4);
    Size own = {logits.shape[2], logits.shape[3]};
    logits = tensor_as(work, logits, TYPE_FLOAT32);
    if (own.height == size.height && own.width == size.width) return logits;
    Tensor result = tensor_new(work, TYPE_FLOAT32, SHAPE(logits.shape[0], logits.shape[1], size.height, size.width));
    for (size_t plane = 0; plane < logits.shape[0] * logits.shape[1]; plane++)
        resize_plane(work, (float *)logits.data + plane * own.height * own.width, own, own.width,
                     (float *)result.data + plane * size.height * size.width, size, align_corners);
    return result;
}

Tensor step_resize_map(Workspace *work, Tensor value, size_t height, size_t width, bool align_corners) {
    return step_resize_logits(work, value, (Size){height, width}, align_corners);
}

Tensor step_rescale(Workspace *work, Tensor pixels, size_t height, size_t width, bool keep_ratio) {
    if (!keep_ratio) return step_resize(work, pixels, height, width);
    Size own = picture_size_of(work, pixels);
    double high = (double)own.height, wide = (double)own.width;
    double factor = fmin(fmax((double)height, (double)width) / fmax(high, wide),
                         fmin((double)height, (double)width) / fmin(high, wide));
    return step_resize(work, pixels, (size_t)fmax(1, high * factor + 0.5), (size_t)fmax(1, wide * factor + 0.5));
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static Tensor pad_to_window(Workspace *work, Tensor pixels, Size window, Numbers fill) {
    Size own = picture_size_of(work, pixels);
    if (own.height >= window.height && own.width >= window.width) return pixels;
    size_t height = own.height > window.height ? own.height : window.height, channels = pixels.shape[3];
    size_t width = own.width > window.width ? own.width : window.width;
    Tensor canvas = tensor_new(work, TYPE_FLOAT32, SHAPE(1, height, width, channels));
    float *to = canvas.data;
    for (size_t y = 0; y < height; y++)
        for (size_t x = 0; x < width; x++)
            for (size_t c = 0; c < channels; c++)
                *to++ = (float)(y < own.height && x < own.width ? tensor_get(&pixels, (y * own.width + x) * channels + c)
                                                                : fill.at[c % fill.count]);
    return canvas;
}

/* Adds the part of each plane of `scores` that lies inside `total`. */
static void add_window(Tensor total, Tensor scores, size_t top, size_t left) {
    size_t height = total.shape[2], width = total.shape[3];
    for (size_t c = 0; c < scores.shape[1]; c++) {
        for (size_t y = 0; y < smaller(scores.shape[2], height - top); y++) {
            const float *from = (float *)scores.data + (c * scores.shape[2] + y) * scores.shape[3];
            float *to = (float *)total.data + (c * height + top + y) * width + left;
            for (size_t x = 0; x < smaller(scores.shape[3], width - left); x++) to[x] += from[x];
        }
    }
}

/* Where each window starts along one axis, and how many windows cover each place. Returns how many there are. */
static size_t window_starts(size_t length, size_t window, size_t stride, size_t *starts, float *visits) {
    size_t last = length > window ? length - window : 0, count = (last + stride - 1) / stride + 1;
    for (size_t i = 0; i < count; i++) {
        starts[i] = smaller(i * stride, last);
        for (size_t at = starts[i]; at < smaller(starts[i] + window, length); at++) visits[at]++;
    }
    return count;
}

Tensor step_slide(Workspace *work, Tensor pixels, Infer infer, Size window, Size stride, Numbers fill,
                  bool align_corners) {
    Size own = picture_size_of(work, pixels);
    size_t *tops = work_take(work, own.height, sizeof *tops), *lefts = work_take(work, own.width, sizeof *lefts);
    float *row_visits = work_take_zeros(work, own.height, sizeof(float));
    float *column_visits = work_take_zeros(work, own.width, sizeof(float));
    size_t rows = window_starts(own.height, window.height, stride.height, tops, row_visits);
    size_t columns = window_starts(own.width, window.width, stride.width, lefts, column_visits);
    pixels = pad_to_window(work, pixels, window, fill);
    Tensor total = tensor_new(work, TYPE_FLOAT32, SHAPE(1, 0, own.height, own.width));
    for (size_t i = 0; i < rows * columns; i++) {
        size_t mark = work->used, top = tops[i / columns], left = lefts[i % columns];
        Tensor scores = infer.run(infer.model, crop_pixels(work, pixels, top, left, window));
        scores = step_resize_logits(work, scores, window, align_corners);
        if (scores.shape[1] > total.shape[1]) { /* The first window, or one with a label that no earlier one had. */
            void *larger = work_take_zeros(work, scores.shape[1], own.height * own.width * sizeof(float));
            total.data = memcpy(larger, total.data, tensor_bytes(total));
            total.shape[1] = scores.shape[1];
            mark = work->used;
        }
        add_window(total, scores, top, left);
        work->used = mark;
    }
    float *sums = total.data;
    for (size_t y = 0; y < total.shape[1] * own.height; y++)
        for (size_t x = 0; x < own.width; x++) *sums++ /= fmaxf(row_visits[y % own.height] * column_visits[x], 1);
    return total;
}

Tensor step_infer_once(Tensor pixels, Infer infer) { return infer.run(infer.model, pixels); }

Size step_fixed_size(size_t height, size_t width) { return (Size){height, width}; }

Tensor step_as_scores(Workspace *work, Tensor answer, Map kind) {
    REQUIRE(work, answer.rank >= 3 && tensor_count(answer) > 0);
    answer.shape[0] = 1;
    if (kind == MAP_NHWC) answer = step_to_layout(work, answer, LAYOUT_NCHW);
    answer = tensor_as(work, answer, TYPE_FLOAT32);
    if (kind != MAP_LABELS) return answer;
    const size_t *sides = answer.shape + (answer.shape[answer.rank - 1] == 1 ? 1 : answer.rank - 2);
    size_t count = tensor_count(answer), classes = 1;
    const float *labels = answer.data;
    REQUIRE(work, count == sides[0] * sides[1]);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(work, labels[i] < 65536);
        if (labels[i] >= (float)classes) classes = (size_t)labels[i] + 1;
    }
    float *votes = work_take_zeros(work, classes, count * sizeof *votes);
    for (size_t i = 0; i < count; i++)
        if (labels[i] >= 0) votes[(size_t)labels[i] * count + i] = 1;
    return tensor_of(votes, TYPE_FLOAT32, SHAPE(1, classes, sides[0], sides[1]));
}

Tensor step_to_mask(Workspace *work, Tensor scores, Size input_size, Size picture_size, Placement placement,
                    bool align_corners, double threshold) {
    REQUIRE(work, scores.rank == 4);
    Size own = {scores.shape[2], scores.shape[3]};
    Size inner = placement.height ? (Size){placement.height, placement.width} : input_size;
    size_t count = picture_size.height * picture_size.width;
    const float *from = tensor_as(work, scores, TYPE_FLOAT32).data;
    float *at_input = work_take(work, input_size.height * input_size.width, sizeof(float));
    float *plane = work_take(work, count, sizeof(float)), *best = work_take(work, count, sizeof(float));
    int32_t *labels = work_take_zeros(work, count, sizeof *labels);
    for (size_t i = 0; i < count; i++) best[i] = -INFINITY;
    /* A class at a time, since all of them at the picture's size can take gigabytes. */
    for (size_t label = 0; label < scores.shape[1]; label++, from += own.height * own.width) {
        resize_plane(work, from, own, own.width, at_input, input_size, align_corners);
        const float *corner = at_input + (size_t)placement.top * input_size.width + placement.left;
        resize_plane(work, corner, inner, input_size.width, plane, picture_size, align_corners);
        for (size_t i = 0; i < count; i++) {
            if (plane[i] > best[i]) {
                best[i] = plane[i];
                labels[i] = (int32_t)label;
            }
        }
    }
    for (size_t i = 0; i < count && !isnan(threshold); i++) labels[i] = best[i] > (float)threshold;
    return tensor_of(labels, TYPE_INT32, SHAPE(picture_size.height, picture_size.width));
}
