/* The public calls for one context. */
#include "context.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "answer.h"

struct model_context {
    Model model;
#if STATE_COUNT
    /* A stream's state lies in one of the two. The next is written to the other, so an error changes nothing. */
    Workspace kept[2];
    int current;
    bool has_state;
    Tensor state[STATE_COUNT];
#endif
};

typedef struct {
    Model *model;
    const onnxport_frame *frame;
    const onnxport_tensor *inputs;
    size_t count;
    model_result *result;
} Request;

typedef struct { Workspace work; int width, height; onnxport_placement *placement; } Placing;

bool refuse_call(onnxport_error *error, const char *message) {
    if (error) snprintf(error->message, sizeof error->message, "%s", message);
    return false;
}

static const char *fault_of(const onnxport_settings *settings) {
    if (!settings) return "The settings are NULL.";
    if (!settings->folder == !settings->files) return "The settings need a folder or files, and not both.";
    if (settings->threads < 0) return "The number of threads is negative. Give 0 for the default.";
    for (size_t i = 0; settings->files && i < settings->file_count; i++)
        if (!settings->files[i].name || !settings->files[i].data || !settings->files[i].size)
            return "Each file in the settings needs a name, data and a size.";
    return NULL;
}

model_context *open_context(const onnxport_settings *settings, int position, const model_context *first,
                            onnxport_error *error) {
    const char *fault = fault_of(settings);
    model_context *context = fault ? NULL : calloc(1, sizeof *context);
    if (!context) {
        refuse_call(error, fault ? fault : "There is not enough memory.");
        return NULL;
    }
    if (model_open_with(&context->model, settings, RUNTIMES, position, first ? &first->model : NULL)) return context;
    refuse_call(error, context->model.work.error);
    model_destroy(context);
    return NULL;
}

model_context *model_create(const onnxport_settings *settings, onnxport_error *error) {
    return open_context(settings, -1, NULL, error);
}

void model_destroy(model_context *context) {
    if (context) model_close(&context->model);
#if STATE_COUNT
    for (int i = 0; context && i < 2; i++) work_free(&context->kept[i]);
#endif
    free(context);
}

static Tensor checked_tensor(Workspace *work, const onnxport_tensor *given, size_t position) {
    if (given->rank < 0 || given->rank > MAX_RANK || (unsigned)given->type > ONNXPORT_BOOL)
        work_fail(work, "Input %zu needs a type, and a rank from 0 to %d.", position, MAX_RANK);
    double count = 1;
    for (int axis = 0; axis < given->rank; axis++) count *= given->shape[axis] ? (double)given->shape[axis] : 1;
    if (count > (double)(SIZE_MAX / 16)) work_fail(work, "Input %zu is too large for this processor.", position);
    if (INPUTS[position].kind == INPUT_IMAGE && (given->rank != 4 || (given->shape[3] != 3 && given->shape[3] != 1) ||
                                                 !given->shape[0] || !given->shape[1] || !given->shape[2]))
        work_fail(work, "Input %zu is a picture, and needs the shape [1, height, width, 3], with no side of 0.", position);
    Tensor tensor = tensor_of((void *)given->data, (Type)given->type, given->rank, given->shape); /* No step writes to it. */
    if (!tensor.data && tensor_count(tensor)) work_fail(work, "Input %zu needs data, and has NULL.", position);
    if (!tensor.data) tensor.data = work_take(work, 0, 0); /* An empty std::vector has none. */
    return tensor;
}

static void check_inputs(Workspace *work, const onnxport_tensor *given, size_t count, Tensor *inputs) {
    if (count != INPUT_COUNT) work_fail(work, "The model takes %d input(s), and was given %zu.", INPUT_COUNT, count);
    for (size_t i = 0; i < INPUT_COUNT; i++) inputs[i] = checked_tensor(work, &given[i], i);
}

static void answer_request(void *argument) {
    const Request *request = argument;
    Workspace *work = &request->model->work;
    Tensor inputs[INPUT_COUNT], results[RESULT_COUNT];
    work->used = 0;
    if (request->frame) {
        bundle_run_frame(request->model, request->frame, results);
    } else {
        check_inputs(work, request->inputs, request->count, inputs);
        bundle_run(request->model, inputs, results);
    }
    read_answer(work, results, request->result);
}

static bool process(model_context *context, Request request, onnxport_error *error) {
    static const model_result empty;
    if (request.result) *request.result = empty;
    if (!context || !request.result || !(request.frame || request.inputs))
        return refuse_call(error, "The context, the input or the result is NULL.");
    request.model = &context->model;
    return work_try(&context->model.work, answer_request, &request) || refuse_call(error, context->model.work.error);
}

bool model_process(model_context *context, const onnxport_frame *frame, model_result *result, onnxport_error *error) {
    return process(context, (Request){.frame = frame, .result = result}, error);
}

bool model_process_tensors(model_context *context, const onnxport_tensor *inputs, size_t count, model_result *result,
                           onnxport_error *error) {
    return process(context, (Request){.inputs = inputs, .count = count, .result = result}, error);
}

#if STATE_COUNT
#define FED_COUNT COUNT(((model_steps *)0)->outputs)

typedef struct {
    model_context *context;
    const onnxport_tensor *inputs;
    size_t count;
    model_steps result;
    Tensor state[STATE_COUNT];
} Piece;

static void copy_state(Workspace *work, const Tensor *from, Tensor *to) {
    for (size_t i = 0; i < STATE_COUNT; i++) {
        Tensor copy = tensor_new(work, from[i].type, from[i].rank, from[i].shape);
        memcpy(copy.data, from[i].data, tensor_bytes(copy));
        to[i] = copy;
    }
}

static void keep_state(void *argument) {
    Piece *piece = argument;
    Workspace *spare = &piece->context->kept[!piece->context->current];
    spare->used = 0;
    copy_state(spare, piece->state, piece->state);
}

static void feed_piece(void *argument) {
    Piece *piece = argument;
    model_context *context = piece->context;
    Workspace *work = &context->model.work;
    Tensor inputs[INPUT_COUNT + STATE_COUNT], results[FED_COUNT + STATE_COUNT];
    work->used = 0;
    check_inputs(work, piece->inputs, piece->count, inputs);
    if (context->has_state) copy_state(work, context->state, inputs + INPUT_COUNT);
    else bundle_fresh_state(&context->model, inputs + INPUT_COUNT);
    bundle_feed(&context->model, inputs, results);
    piece->result.steps = results[0].shape[0];
    for (size_t i = 0; i < FED_COUNT; i++) {
        Tensor rows = results[i].type == TYPE_FLOAT16 ? tensor_as(work, results[i], TYPE_FLOAT32) : results[i];
        piece->result.outputs[i] = (onnxport_tensor){rows.data, (onnxport_type)rows.type, rows.rank, {0}};
        memcpy(piece->result.outputs[i].shape, rows.shape, (size_t)rows.rank * sizeof *rows.shape);
    }
    memcpy(piece->state, results + FED_COUNT, sizeof piece->state);
    Workspace *spare = &context->kept[!context->current];
    if (!work_try(spare, keep_state, piece)) work_fail(work, "%s", spare->error);
}

bool model_feed(model_context *context, const onnxport_tensor *inputs, size_t count, model_steps *result,
                onnxport_error *error) {
    Piece piece = {.context = context, .inputs = inputs, .count = count};
    if (result) *result = piece.result;
    if (!context || !inputs || !result) return refuse_call(error, "The context, the input or the result is NULL.");
    if (!work_try(&context->model.work, feed_piece, &piece)) return refuse_call(error, context->model.work.error);
    memcpy(context->state, piece.state, sizeof context->state);
    context->current = !context->current;
    context->has_state = true;
    *result = piece.result;
    return true;
}

void model_reset(model_context *context) {
    if (context) context->has_state = false;
}
#endif

static void place(void *argument) {
    Placing *placing = argument;
    Tensor outline = tensor_of(NULL, TYPE_UINT8, SHAPE(1, (size_t)placing->height, (size_t)placing->width, 3));
    *placing->placement = bundle_place(&placing->work, outline);
}

bool model_place(int width, int height, onnxport_placement *placement, onnxport_error *error) {
    Placing placing = {.width = width, .height = height, .placement = placement};
    if (!placement) return refuse_call(error, "The placement is NULL.");
    if (width < 1 || height < 1 || width > LONGEST_FRAME_SIDE || height > LONGEST_FRAME_SIDE)
        return refuse_call(error, "The width and the height must be from 1 to 32768.");
    return work_try(&placing.work, place, &placing) || refuse_call(error, placing.work.error);
}
