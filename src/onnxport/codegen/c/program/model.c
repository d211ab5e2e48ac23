#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { Model *model; const char *folder; } Opening;
typedef struct {
    void (*routine)(Model *, const Tensor *, Tensor *);
    Model *model;
    const Tensor *inputs;
    Tensor *results;
} Frame;

static void open_stages(void *argument) {
    const Opening *opening = argument;
    Model *model = opening->model;
    for (size_t i = 0; i < STAGE_COUNT; i++) {
        char *path = work_take(&model->work, strlen(opening->folder) + strlen(STAGES[i].file) + 2, 1);
        sprintf(path, "%s/%s", opening->folder, STAGES[i].file);
        if (!(model->states[i] = calloc(1, model->runtimes[i]->state_size)))
            work_fail(&model->work, "There is not enough memory.");
        model->runtimes[i]->open(&model->work, model->states[i], &STAGES[i], path);
    }
}

bool model_open(Model *model, const char *folder, const Runtime *const *runtimes) {
    memset(model, 0, sizeof *model);
    memcpy(model->runtimes, runtimes, sizeof model->runtimes);
    return work_try(&model->work, open_stages, &(Opening){model, folder});
}

static void run_frame(void *argument) {
    const Frame *frame = argument;
    frame->model->work.used = 0;
    frame->routine(frame->model, frame->inputs, frame->results);
}

bool model_run(Model *model, const Tensor *inputs, Tensor *results) {
    return work_try(&model->work, run_frame, &(Frame){bundle_run, model, inputs, results});
}

bool model_check(Model *model, const Tensor *inputs, Tensor *outputs) {
    return work_try(&model->work, run_frame, &(Frame){bundle_check, model, inputs, outputs});
}

void model_close(Model *model) {
    for (size_t i = 0; i < STAGE_COUNT; i++) {
        if (model->states[i]) model->runtimes[i]->close(model->states[i]);
        free(model->states[i]);
        model->states[i] = NULL;
    }
    work_free(&model->work);
}

/* An NPU reads as many bytes as its model takes, whatever it is given. */
static void require_shape(Workspace *work, const Port *port, Tensor tensor) {
    if (port->rank >= 0 && port->rank != tensor.rank)
        work_fail(work, "The input '%s' has %d axes, and the model takes %d.", port->name, tensor.rank, port->rank);
    for (int axis = 0; axis < port->rank; axis++)
        if (port->shape[axis] >= 0 && (size_t)port->shape[axis] != tensor.shape[axis])
            work_fail(work, "Axis %d of the input '%s' is %zu, and the model takes %ld.", axis, port->name,
                      tensor.shape[axis], port->shape[axis]);
}

void run_stage(Model *model, size_t index, Tensors inputs, Tensor **outputs) {
    const Stage *stage = &STAGES[index];
    Tensor results[MOST_PORTS];
    for (size_t i = 0; i < inputs.count; i++) require_shape(&model->work, &stage->inputs[i], inputs.at[i]);
    model->runtimes[index]->run(&model->work, model->states[index], stage, inputs.at, results);
    for (size_t i = 0; i < stage->output_count; i++) *outputs[i] = results[i];
}

Tensor tensor_for(Workspace *work, const Port *port, Type type) {
    size_t shape[MAX_RANK];
    bool is_fixed = port->rank >= 0;
    for (int axis = 0; axis < port->rank; axis++) {
        is_fixed &= port->shape[axis] >= 0;
        shape[axis] = (size_t)port->shape[axis];
    }
    if (!is_fixed) work_fail(work, "This runtime needs a fixed shape for '%s'. Export with --shape.", port->name);
    return tensor_new(work, type, port->rank, shape);
}
