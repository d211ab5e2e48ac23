/* Holds the steps against the results of onnxport. Stored outputs take the place of the runtime. */
#include <math.h>
#include <stdio.h>

#include "files.h"
#include "model.h"

/* Of a larger array, only every 101st value is stored. */
#define MOST_VALUES (1 << 20)
#define STRIDE 101

typedef struct { bool has_run; Tensor outputs[MOST_PORTS]; } Replay;

static Model model;
static Workspace files;
static Tensor expected_inputs[STAGE_COUNT][MOST_PORTS];
static int failures;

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
    (void)work;
    for (size_t i = 0; i < stage->input_count && !replay->has_run; i++)
        compare(stage->inputs[i].name, inputs[i], expected_inputs[stage - STAGES][i], false);
    for (size_t i = 0; i < stage->output_count; i++) outputs[i] = replay->outputs[i];
    replay->has_run = true;
}

static void replay_close(void *state) { (void)state; }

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
