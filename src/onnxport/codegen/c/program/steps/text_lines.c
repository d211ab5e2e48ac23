#include "steps/text_lines.h"

#include <string.h>

#include "steps/scores.h"

#define SEAM_REACH 2 /* Two windows are joined where they agree on this many frames to either side. */

typedef struct { float label, score; } Frame;

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static Tensor resize_line(Workspace *work, Tensor pixels, size_t height) {
    Size own = picture_size_of(work, pixels);
    return step_resize(work, pixels, height, (height * own.width + own.height - 1) / own.height);
}

Tensor step_fit_line(Workspace *work, Tensor pixels, size_t height, size_t min_width, size_t max_width, int pad_value) {
    Tensor line = resize_line(work, pixels, height);
    size_t width = line.shape[2];
    if (width > max_width) return crop_pixels(work, line, 0, 0, (Size){height, max_width});
    if (width >= min_width) return line;
    return step_letterbox(work, line, (Placement){0, 0, height, width}, height, min_width, pad_value);
}

Tensor step_frame_probabilities(Workspace *work, Tensor output, bool time_major, bool logits) {
    REQUIRE(work, output.rank == 3 && tensor_count(output) > 0);
    if (time_major) output = step_transpose(work, output, NUMBERS(1, 0, 2));
    size_t count = output.shape[1], classes = output.shape[2];
    float *scores = tensor_as(work, output, TYPE_FLOAT32).data;
    if (logits) {
        scores = memcpy(work_take(work, count * classes, sizeof *scores), scores, count * classes * sizeof *scores);
        for (size_t i = 0; i < count; i++) softmax_in_place(scores + i * classes, classes, 1);
    }
    return tensor_of(scores, TYPE_FLOAT32, SHAPE(count, classes));
}

Tensor step_best_classes(Workspace *work, Tensor probabilities) {
    REQUIRE(work, probabilities.rank == 2 && probabilities.type == TYPE_FLOAT32);
    size_t count = probabilities.shape[0], classes = probabilities.shape[1];
    Frame *frames = work_take(work, count, sizeof *frames);
    for (size_t i = 0; i < count; i++) {
        const float *scores = (const float *)probabilities.data + i * classes;
        size_t best = best_index(scores, classes, 1);
        frames[i] = (Frame){(float)best, scores[best]};
    }
    return tensor_of(frames, TYPE_FLOAT32, SHAPE(count, 2));
}

/* Where two windows agree best within the middle half of the `count` frames that they share. */
static size_t seam_of(const Frame *earlier, const Frame *later, size_t count) {
    size_t best = 0, most = 0, nearest = SIZE_MAX;
    for (size_t seam = count / 4; seam <= count - count / 4; seam++) {
        size_t agreeing = 0, distance = 2 * seam > count ? 2 * seam - count : count - 2 * seam;
        for (size_t i = seam - smaller(seam, SEAM_REACH); i < smaller(seam + SEAM_REACH, count); i++)
            agreeing += earlier[i].label == later[i].label;
        if (agreeing > most || (agreeing == most && distance < nearest)) {
            best = seam;
            most = agreeing;
            nearest = distance;
        }
    }
    return best;
}

static Tensor read_window(Workspace *work, Tensor line, Infer infer, size_t left, size_t width) {
    Size size = {line.shape[1], smaller(width, line.shape[2] - left)};
    Tensor frames = infer.run(infer.model, crop_pixels(work, line, 0, left, size));
    REQUIRE(work, frames.rank == 2 && frames.shape[0] > 0 && frames.shape[1] == 2 && frames.type == TYPE_FLOAT32);
    return frames;
}

Tensor step_read_in_windows(Workspace *work, Tensor pixels, Infer infer, size_t height, size_t width, size_t overlap) {
    Tensor line = resize_line(work, pixels, height), first = read_window(work, line, infer, 0, width);
    size_t per_window = first.shape[0], count = per_window;
    size_t stride = per_window - smaller(overlap * per_window / width, per_window / 2);
    Frame *frames = work_take(work, line.shape[2] / width + 2, per_window * sizeof *frames);
    memcpy(frames, first.data, tensor_bytes(first));
    for (size_t start = 0, left = 0, mark = work->used; left + width < line.shape[2]; work->used = mark) {
        start += stride;
        left = (size_t)((uint64_t)start * width / per_window);
        Tensor window = read_window(work, line, infer, left, width);
        REQUIRE(work, start <= count && window.shape[0] <= per_window);
        const Frame *later = window.data;
        size_t seam = seam_of(frames + start, later, smaller(count - start, window.shape[0]));
        memcpy(frames + start + seam, later + seam, (window.shape[0] - seam) * sizeof *frames);
        count = start + window.shape[0];
    }
    return tensor_of(frames, TYPE_FLOAT32, SHAPE(count, 2));
}

Tensor step_collapse_frames(Workspace *work, Tensor frames, size_t blank) {
    REQUIRE(work, frames.rank == 2 && frames.shape[1] == 2 && frames.type == TYPE_FLOAT32);
    const Frame *all = frames.data;
    Frame *kept = work_take(work, frames.shape[0], sizeof *kept);
    size_t count = 0;
    for (size_t i = 0; i < frames.shape[0]; i++)
        if (all[i].label != (float)blank && (!i || all[i].label != all[i - 1].label)) kept[count++] = all[i];
    return tensor_of(kept, TYPE_FLOAT32, SHAPE(count, 2));
}

Tensor step_drop_unsure_line(Workspace *work, Tensor characters, double line_threshold) {
    REQUIRE(work, characters.rank == 2 && characters.shape[1] == 2 && characters.type == TYPE_FLOAT32);
    double sum = 0;
    for (size_t i = 0; i < characters.shape[0]; i++) sum += ((const Frame *)characters.data)[i].score;
    if (!(sum >= line_threshold * (double)characters.shape[0])) characters.shape[0] = 0;
    return characters;
}
