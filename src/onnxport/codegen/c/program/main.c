/* Runs the bundle on files, or on its stored samples for a check of this device. */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "answer.h"
#include "files.h"
#include "model.h"

static Model model;
static Workspace files; /* The memory of what is read and written. */
static const char *bundle, *out;
static char **given;
static size_t given_count;
static bool has_printed;

static void require(bool has_worked) {
    if (!has_worked) work_fail(&files, "%s", model.work.error);
}

static void save(const char *stem, const Tensor *results, size_t count) {
    if (mkdir(out, 0777) && errno != EEXIST) work_fail(&files, "%s cannot be made: %s.", out, strerror(errno));
    for (size_t i = 0; i < count; i++) {
        bool is_text = ANSWER_IS_TEXT && i == 0;
        const char *path = path_of(&files, "%s/%s%zu.%s", out, stem, i, is_text ? "txt" : "npy");
        (is_text ? write_text : write_npy)(&files, path, results[i]);
    }
}

static Tensor read_input(const char *path, Input input) {
    const char *suffix = strrchr(path, '.');
    if (input.kind == INPUT_IMAGE) return read_picture(&files, path);
    if (input.kind == INPUT_TENSOR || (suffix && !strcmp(suffix, ".npy"))) return read_npy(&files, path);
    return input.kind == INPUT_POINTS ? read_cloud(&files, path, input.columns) : read_audio(&files, path, input.rate);
}

static int print_and_note(const char *format, ...) PRINTS_LIKE_PRINTF;
static int print_and_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vprintf(format, arguments);
    va_end(arguments);
    has_printed = true;
    return length;
}

static void run_files(void *unused) {
    (void)unused;
    require(model_open(&model, bundle, RUNTIMES));
    for (size_t start = 0; start < given_count; start += INPUT_COUNT, files.used = 0) {
        Tensor inputs[INPUT_COUNT], results[RESULT_COUNT];
        for (size_t i = 0; i < INPUT_COUNT; i++) inputs[i] = read_input(given[start + i], INPUTS[i]);
        require(model_run(&model, inputs, results));
        model_result result;
        read_answer(&files, results, &result);
        puts(given[start]);
        has_printed = false;
        print_answer(&files, &result, print_and_note);
        if (!has_printed) { /* Not on stdout, where a script takes each line for a box. */
            fflush(stdout);
            fprintf(stderr, "%s: nothing was found\n", given[start]);
        }
        if (out) save(path_of(&files, "input%zu.result", start / INPUT_COUNT), results, RESULT_COUNT);
    }
}

static double milliseconds(void) {
    struct timespec now;
    if (clock_gettime(CLOCK_MONOTONIC, &now)) work_fail(&files, "The clock cannot be read: %s.", strerror(errno));
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static const char *stored_file(size_t sample, size_t position) {
    return path_of(&files, "%s/%ssample%zu.%s%zu.npy", bundle, STORED_PREFIX, sample, STORED_ROLE, position);
}

static void run_stored_samples(void *unused) {
    size_t count = 0, length = 0;
    (void)unused;
    if (BUNDLE_IS_APPLICATION) work_fail(&files, "Check each stage by itself, with the program for its folder.");
    for (; file_exists(stored_file(count, 0)); files.used = 0) count++;
    if (!count) work_fail(&files, "%s holds no stored samples. Export it with --save-samples.", bundle);
    require(model_open(&model, bundle, RUNTIMES));
    char *times = work_take(&files, count, 128);
    for (size_t sample = 0, mark = files.used; sample < count; sample++, files.used = mark) {
        Tensor inputs[STORED_INPUT_COUNT], outputs[STORED_OUTPUT_COUNT];
        for (size_t i = 0; i < STORED_INPUT_COUNT; i++) inputs[i] = read_npy(&files, stored_file(sample, i));
        double start = milliseconds();
        require(model_check(&model, inputs, outputs));
        char *line = times + length;
        length += (size_t)sprintf(line, "%ssample%zu %.2f ms\n", STORED_PREFIX, sample, milliseconds() - start);
        fputs(line, stdout);
        save(path_of(&files, "%ssample%zu.output", STORED_PREFIX, sample), outputs, STORED_OUTPUT_COUNT);
    }
    write_text(&files, path_of(&files, "%s/times.txt", out), tensor_of(times, TYPE_UINT8, SHAPE(length - 1)));
    printf("Now run on the PC: onnxport verify BUNDLE --device-outputs %s\n", out);
}

int main(int count, char **arguments) {
    bool checks = count == 4 && !strcmp(arguments[2], "--check");
    if (checks || (count > 4 && !strcmp(arguments[count - 2], "-o"))) {
        out = arguments[count - 1];
        count -= 2;
    }
    if (!checks && (count < 3 || (count - 2) % INPUT_COUNT)) {
        fprintf(stderr, "usage: run BUNDLE INPUT... [-o DIR]   with %d input(s) for each run\n", INPUT_COUNT);
        fputs("       run BUNDLE --check DIR\n", stderr);
        return 2;
    }
    bundle = arguments[1];
    given = arguments + 2;
    given_count = (size_t)count - 2;
    bool has_worked = work_try(&files, checks ? run_stored_samples : run_files, NULL);
    if (!has_worked) fprintf(stderr, "error: %s\n", files.error);
    model_close(&model);
    work_free(&files);
    return !has_worked;
}
