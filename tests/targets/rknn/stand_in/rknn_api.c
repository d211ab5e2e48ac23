/* A stand-in for RKNN's library, which replays the files that board.py writes into the folder in REPLAY.

   It saves the bytes that it is fed beside them, and notes in `calls` what happens to each context, of which only the
   first can run. The call that FAIL names returns an error. With BY_INPUT, the bytes of the first input choose the run. */
#include "rknn_api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL_IF(condition) \
    if ((condition) || (getenv("FAIL") && !strcmp(getenv("FAIL"), __func__))) return -1
#define MOST 16

static unsigned input_count, output_count, run, bound, context_count;
static rknn_tensor_mem *shared[2 * MOST];

static FILE *file(const char *mode, const char *format, unsigned first, unsigned second) {
    char name[64], path[4096];
    sprintf(name, format, first, second);
    sprintf(path, "%s/%s", getenv("REPLAY"), name);
    return fopen(path, mode);
}

static int load(const char *format, unsigned index, void *data, size_t size) {
    FILE *from = file("rb", format, run - 1, index);
    int is_whole = from && fread(data, 1, size, from) == size && fgetc(from) == EOF;
    return (from && fclose(from)) || !is_whole;
}

const char STAND_IN_VERSION[] = "librknnrt version: 2.5.0 (0000000000@2026-01-01T00:00:00)\nlibrknnmrt version: 2.5.0 (";

/* An input that no run expects gets the outputs of the first. */
static void choose_run(const unsigned char *data, size_t size) {
    FILE *from;
    for (run = 0; (from = file("rb", "run%u.expects", run, 0)); run++) {
        size_t same = 0;
        while (same < size && fgetc(from) == data[same]) same++;
        fclose(from);
        if (same == size) return;
    }
    run = 0;
}

static int store(unsigned index, const void *data, size_t size) {
    if (getenv("BY_INPUT")) return choose_run(data, size), 0;
    FILE *to = file("wb", "run%u.fed%u", run, index);
    return fwrite(data, 1, size, to) != size || fclose(to);
}

static int note(const char *call, rknn_context context, unsigned value) {
    FILE *calls = file("a", "calls", 0, 0);
    fprintf(calls, "%s %u %u\n", call, (unsigned)context - 7, value);
    return fclose(calls);
}

static int is_open(rknn_context context) { return context >= 7 && context < 7 + context_count; }

int rknn_init(rknn_context *context, void *model, uint32_t size, uint32_t flags, void *more) {
    char start[5] = "";
    FILE *named = size ? NULL : fopen(model, "rb"), *counts = file("r", "counts", 0, 0);
    FAIL_IF(flags || more || (!size && (!named || !fgets(start, 5, named) || fclose(named))));
    FAIL_IF(strncmp(size ? model : start, "RKNN", 4) || note("init", *context = 7 + context_count++, size));
    return fscanf(counts, "%u %u", &input_count, &output_count) != 2 || fclose(counts) ? -1 : 0;
}

int rknn_destroy(rknn_context context) { return is_open(context) ? note("destroy", context, bound) : -1; }

int rknn_query(rknn_context context, rknn_query_cmd what, void *answer, uint32_t size) {
    rknn_tensor_attr *a = answer;
    unsigned type;
    FAIL_IF(!is_open(context) || size != (what == RKNN_QUERY_IN_OUT_NUM ? sizeof(rknn_input_output_num) : sizeof *a));
    if (what == RKNN_QUERY_IN_OUT_NUM) return *(rknn_input_output_num *)answer = (rknn_input_output_num){input_count, output_count}, 0;
    FILE *from = file("r", "query%u.%u", what, a->index);
    int count = fscanf(from, "%u %u %u %d %d %f %u %u %u %u", &a->fmt, &type, &a->qnt_type, &a->zp, &a->fl, &a->scale,
                       &a->n_elems, &a->w_stride, &a->size_with_stride, &a->n_dims);
    for (unsigned i = 0; i < a->n_dims; i++) count += fscanf(from, "%u", &a->dims[i]) - 1;
    a->type = (rknn_tensor_type)type;
    return fclose(from) || count != 10 ? -1 : 0;
}

int rknn_run(rknn_context context, void *more) {
    FAIL_IF(context != 7 || more);
    for (unsigned i = 0; i < input_count && bound; i++) FAIL_IF(store(i, shared[i]->virt_addr, shared[i]->size));
    run++;
    for (unsigned i = input_count; i < bound; i++)
        FAIL_IF(load("run%u.native%u", i - input_count, shared[i]->virt_addr, shared[i]->size));
    return 0;
}

rknn_tensor_mem *rknn_create_mem(rknn_context context, uint32_t size) {
    if (context != 7 || (getenv("FAIL") && !strcmp(getenv("FAIL"), __func__))) return NULL;
    rknn_tensor_mem *memory = malloc(sizeof *memory);
    *memory = (rknn_tensor_mem){malloc(size), size};
    return shared[bound++] = memory;
}

int rknn_destroy_mem(rknn_context context, rknn_tensor_mem *memory) {
    free(memory->virt_addr);
    free(memory);
    bound--;
    return context == 7 ? 0 : -1;
}

/* An input is either pixels that the NPU converts, or is in its own form and passes through. */
int rknn_set_io_mem(rknn_context context, rknn_tensor_mem *memory, rknn_tensor_attr *attributes) {
    int is_input = bound <= input_count, is_pixels = attributes->type == RKNN_TENSOR_UINT8;
    FAIL_IF(context != 7 || memory != shared[attributes->index + (is_input ? 0 : input_count)]);
    FAIL_IF(is_input && (is_pixels ? attributes->pass_through || attributes->fmt != RKNN_TENSOR_NHWC : !attributes->pass_through));
    return 0;
}

#ifndef SMALL_CHIP
int rknn_dup_context(rknn_context *first, rknn_context *copy) {
    FAIL_IF(*first != 7);
    return note("dup", *copy = 7 + context_count++, 0);
}

int rknn_set_core_mask(rknn_context context, rknn_core_mask mask) {
    FAIL_IF(!is_open(context));
    return note("cores", context, mask);
}

int rknn_inputs_set(rknn_context context, uint32_t count, rknn_input *inputs) {
    FAIL_IF(context != 7 || count != input_count);
    for (unsigned i = 0; i < count; i++) {
        FILE *form = file("w", "run%u.form%u", run, i);
        fprintf(form, "%u %u %u", inputs[i].fmt, (unsigned)inputs[i].type, inputs[i].pass_through);
        FAIL_IF(fclose(form) || store(inputs[i].index, inputs[i].buf, inputs[i].size));
    }
    return 0;
}

int rknn_outputs_get(rknn_context context, uint32_t count, rknn_output *outputs, void *more) {
    FAIL_IF(context != 7 || count != output_count || more);
    for (rknn_output *each = outputs; each < outputs + count; each++)
        FAIL_IF(!each->is_prealloc ||
                load(each->want_float ? "run%u.float%u" : "run%u.plain%u", each->index, each->buf, each->size));
    return 0;
}

int rknn_outputs_release(rknn_context context, uint32_t count, rknn_output *outputs) {
    FAIL_IF(context != 7 || count != output_count);
    for (unsigned i = 0; i < count; i++) outputs[i].buf = NULL;
    return 0;
}
#endif
