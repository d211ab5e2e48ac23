/* Holds the steps against the results of onnxport. Stored outputs take the place of the runtime. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "files.h"
#include "model.h"
#if BUNDLE_TAKES_FRAMES
#include "steps/frames.h"
#endif

/* Of a larger array, only every 101st value is stored. */
#define MOST_VALUES (1 << 20)
#define STRIDE 101

typedef struct { bool has_run; Tensor outputs[MOST_PORTS]; } Replay;

static Model model;
static Workspace files;
static Tensor expected_inputs[STAGE_COUNT][MOST_PORTS];
static int failures;
static Tensor *first_input; /* Where set, it gets a copy of what the first network is fed. */
static bool stops_there;

static Tensor copied(Tensor tensor) {
    tensor.data = memcpy(work_take(&files, tensor_bytes(tensor), 1), tensor.data, tensor_bytes(tensor));
    return tensor;
}

static double largest_of(Tensor values) {
    double largest = 0;
    for (size_t i = 0, count = tensor_count(values); i < count; i++)
        if (isfinite(tensor_get(&values, i))) largest = fmax(largest, fabs(tensor_get(&values, i)));
    return largest;
}

static bool is_near(double found, double expected, double share, double largest) {
    if (!isfinite(expected)) return found == expected || (isnan(found) && isnan(expected));
    return fabs(found - expected) <= share * (fabs(expected) + largest / 100);
}

/* Two rows can change places where their scores are equal but for rounding. */
static bool same_rows(Tensor found, Tensor expected) {
    size_t count = tensor_count(expected), width = found.shape[1];
    size_t score = (size_t)(SCORE_COLUMN < 0 ? (long)width + SCORE_COLUMN : SCORE_COLUMN);
    const float *ours = found.data, *theirs = expected.data;
    double largest = largest_of(expected);
    bool is_same = tensor_count(found) == count;
    for (size_t row = 0; row < count && is_same; row += width) {
        size_t alike = 0;
        for (size_t other = 0; other < count && alike < width; other += width)
            for (alike = 0; alike < width && is_near(ours[other + alike], theirs[row + alike], 1e-4, largest);) alike++;
        is_same = alike == width && is_near(ours[row + score], theirs[row + score], 1e-4, 1);
    }
    return is_same;
}

static bool agrees(Tensor found, Tensor expected, bool is_result) {
    if (is_result && ANSWER_IS_RANKED) return same_rows(found, expected);
    size_t stride = tensor_count(found) > MOST_VALUES ? STRIDE : 1, count = tensor_count(expected), different = 0;
    if ((tensor_count(found) + stride - 1) / stride != count) return false;
    double share = expected.type == TYPE_FLOAT16 ? 1e-2 : expected.type <= TYPE_FLOAT64 ? 1e-4 : 0;
    double largest = largest_of(expected);
    for (size_t i = 0; i < count; i++)
        different += !is_near(tensor_get(&found, i * stride), tensor_get(&expected, i), share, largest);
    /* A label can differ where two scores are equal but for rounding. */
    return different <= (is_result && share == 0 ? count / 10000 : 0);
}

static void compare(const char *name, Tensor found, Tensor expected, bool is_result) {
    bool is_same = agrees(found, expected, is_result);
    printf("%s, %zu values: %s\n", name, tensor_count(found), is_same ? "ok" : "DIFFERS");
    failures += !is_same;
}

static Tensor stored(size_t stage, const char *role, size_t position) {
    return read_npy(&files, path_of(&files, "selftest/stage%zu.%s%zu.npy", stage, role, position));
}

static void replay_open(Workspace *work, void *state, const Stage *stage, const char *path) {
    Replay *replay = state;
    size_t index = (size_t)(stage - STAGES);
    (void)work;
    (void)path;
    for (size_t i = 0; i < stage->input_count; i++) expected_inputs[index][i] = stored(index, "input", i);
    for (size_t i = 0; i < stage->output_count; i++) replay->outputs[i] = stored(index, "output", i);
}

static void replay_run(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Replay *replay = state;
    if (first_input && stage == STAGES) {
        *first_input = copied(inputs[0]);
        if (stops_there) work_fail(work, "The test needs no more.");
    }
    for (size_t i = 0; i < stage->input_count && !replay->has_run; i++)
        compare(stage->inputs[i].name, inputs[i], expected_inputs[stage - STAGES][i], false);
    for (size_t i = 0; i < stage->output_count; i++) outputs[i] = replay->outputs[i];
    replay->has_run = true;
}

static void replay_close(void *state) { (void)state; }

#if BUNDLE_TAKES_FRAMES

#define COLOR_TOLERANCE 0.6 /* Half a level from rounding, and the rest from integer arithmetic. */

/* Noise in rows with padding. It has every colour, and shows a wrong weight or place in almost every pixel. */
static onnxport_frame noise_frame(onnxport_format format, Size size) {
    size_t stride = 4 * size.width + 6, count = 2 * stride * size.height;
    uint8_t *bytes = work_take(&files, count, 1);
    uint32_t state = format;
    for (size_t i = 0; i < count; i++) bytes[i] = (uint8_t)((state = state * 1664525u + 1013904223u) >> 24);
    onnxport_color color = format <= ONNXPORT_YUYV ? (onnxport_color)format : ONNXPORT_NOT_YUV; /* One each. */
    return onnxport_frame_of(format, color, bytes, (int)size.width, (int)size.height, stride);
}

static double byte_at(const onnxport_frame *frame, int plane, size_t row, size_t place) {
    return ((const uint8_t *)frame->planes[plane])[row * frame->strides[plane] + place];
}

/* By the standards' formula, without rounding. */
static double exact_color(const onnxport_frame *frame, size_t y, size_t x, size_t channel) {
    double luma = byte_at(frame, 0, y, frame->format == ONNXPORT_YUYV ? 2 * x : x), chroma[2];
    for (int c = 0; c < 2; c++) {
        switch (frame->format) {
        case ONNXPORT_NV12: chroma[c] = byte_at(frame, 1, y / 2, x / 2 * 2 + (c == 1)); break;
        case ONNXPORT_NV21: chroma[c] = byte_at(frame, 1, y / 2, x / 2 * 2 + (c == 0)); break;
        case ONNXPORT_I420: chroma[c] = byte_at(frame, 1 + c, y / 2, x / 2); break;
        case ONNXPORT_YUYV: chroma[c] = byte_at(frame, 0, y, x / 2 * 4 + (c ? 3 : 1)); break;
        case ONNXPORT_RGB: return byte_at(frame, 0, y, 3 * x + channel);
        case ONNXPORT_BGR: return byte_at(frame, 0, y, 3 * x + 2 - channel);
        case ONNXPORT_RGBA: return byte_at(frame, 0, y, 4 * x + channel);
        default: return luma;
        }
    }
    bool is_limited = frame->color == ONNXPORT_BT601_LIMITED || frame->color == ONNXPORT_BT709_LIMITED;
    bool is_601 = frame->color == ONNXPORT_BT601_LIMITED || frame->color == ONNXPORT_BT601_FULL;
    double of_red = is_601 ? 0.299 : 0.2126, of_blue = is_601 ? 0.114 : 0.0722, gain = is_limited ? 255.0 / 112 : 2;
    if (is_limited) luma = (luma - 16) * 255 / 219;
    double blue = luma + (chroma[0] - 128) * gain * (1 - of_blue), red = luma + (chroma[1] - 128) * gain * (1 - of_red);
    double value = channel == 0 ? red : channel == 2 ? blue : (luma - of_red * red - of_blue * blue) / (1 - of_red - of_blue);
    return value < 0 ? 0 : value > 255 ? 255 : value;
}

static bool has_exact_colors(const onnxport_frame *frame, Tensor pixels) {
    const uint8_t *found = pixels.data;
    for (size_t y = 0; y < pixels.shape[1]; y += 7) /* Both even and odd rows. */
        for (size_t i = 0, length = 3 * pixels.shape[2]; i < length; i++)
            if (fabs(found[y * length + i] - exact_color(frame, y, i / 3, i % 3)) > COLOR_TOLERANCE) return false;
    return true;
}

static bool is_identical(Tensor a, Tensor b) {
    bool has_same_form = a.data && b.data && a.type == b.type && a.rank == b.rank;
    return has_same_form && !memcmp(a.shape, b.shape, (size_t)a.rank * sizeof(size_t)) && !memcmp(a.data, b.data, tensor_bytes(a));
}

/* The pass over a frame must feed the bytes that the steps make of its picture, and lead to the same answer. */
static bool agrees_with_steps(const onnxport_frame *frame, Tensor pixels) {
    Tensor by_steps = {0}, in_one_pass = {0}, results[RESULT_COUNT];
    stops_there = frame->format != ONNXPORT_NV12; /* What follows the network is the same for all formats. */
    first_input = &by_steps;
    Tensor answer = model_run(&model, &pixels, results) ? copied(results[0]) : (Tensor){0};
    first_input = &in_one_pass;
    bool has_same_answer = model_run_frame(&model, frame, results) && is_identical(answer, results[0]);
    first_input = NULL;
    return is_identical(by_steps, in_one_pass) && (stops_there || has_same_answer);
}

static void test_frames(Size picture) {
    static const char *const names[] = {"NV12", "NV21", "I420", "YUYV", "RGB", "BGR", "RGBA", "grey"};
    Size size = {picture.height + picture.height % 2, picture.width + picture.width % 2};
    for (size_t i = 0, mark = files.used; i < COUNT(names); i++, files.used = mark) {
        onnxport_frame frame = noise_frame((onnxport_format)(ONNXPORT_NV12 + i), size);
        Tensor pixels = frame_pixels(&files, &frame);
        bool is_same = has_exact_colors(&frame, pixels) && (!BUNDLE_HAS_ONE_PASS || agrees_with_steps(&frame, pixels));
        printf("%s frame: %s\n", names[i], is_same ? "ok" : "DIFFERS");
        failures += !is_same;
    }
}

#endif

static void test(void *unused) {
    static const Runtime replay = {sizeof(Replay), replay_open, replay_run, replay_close};
    const Runtime *runtimes[STAGE_COUNT];
    Tensor inputs[INPUT_COUNT], results[RESULT_COUNT];
    (void)unused;
    for (size_t i = 0; i < STAGE_COUNT; i++) runtimes[i] = &replay;
    for (size_t i = 0; i < INPUT_COUNT; i++) inputs[i] = read_npy(&files, path_of(&files, "selftest/input%zu.npy", i));
    if (!model_open(&model, "selftest", runtimes) || !model_run(&model, inputs, results))
        work_fail(&files, "%s", model.work.error);
    for (size_t i = 0; i < RESULT_COUNT; i++)
        compare(RESULT_NAMES[i], results[i], read_npy(&files, path_of(&files, "selftest/result%zu.npy", i)), true);
#if BUNDLE_TAKES_FRAMES
    test_frames(picture_size_of(&files, inputs[0]));
#endif
    if (failures) work_fail(&files, "These steps do not compute what onnxport verified.");
}

int main(void) {
    bool has_passed = work_try(&files, test, NULL);
    if (has_passed) puts("The self-test passed.");
    else fprintf(stderr, "The self-test failed: %s\n", files.error);
    model_close(&model);
    work_free(&files);
    return !has_passed;
}
