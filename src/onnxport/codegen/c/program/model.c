#include "model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "files.h"

typedef struct {
    void (*routine)(Model *, const Tensor *, Tensor *);
    Model *model;
    const Tensor *inputs;
    Tensor *results;
} TensorRun;
typedef struct { Model *model; const onnxport_frame *frame; Tensor *results; } FrameRun;

/* The steps and the runtime's settings are compiled in, so a bundle with other ones would give wrong answers. */
static void require_same_steps(Workspace *work, const char *folder) {
    const char *path = path_of(work, "%s/onnxport.json", folder);
    const char *manifest = file_exists(path) ? read_text(work, path) : "";
    if (strstr(manifest, "\"processing_sha256\":") && !strstr(manifest, PROCESSING_SHA256))
        work_fail(work, "%s has other processing or settings than this program. Run `onnxport code` for it, and build again.",
                  folder);
}

static void open_stages(void *argument) {
    Model *model = argument;
    const char *folder = model->setups[0].settings.folder;
    if (folder) require_same_steps(&model->work, folder);
    for (size_t i = 0; i < STAGE_COUNT; i++) {
        char *path = work_take(&model->work, (folder ? strlen(folder) : 0) + strlen(STAGES[i].file) + 2, 1);
        if (folder) sprintf(path, "%s/%s", folder, STAGES[i].file);
        else strcpy(path, STAGES[i].file);
        if (!(model->states[i] = calloc(1, model->runtimes[i]->state_size)))
            work_fail(&model->work, "There is not enough memory.");
        model->runtimes[i]->open(&model->work, model->states[i], &STAGES[i], path);
    }
}

bool model_open_with(Model *model, const onnxport_settings *settings, const Runtime *const *runtimes, int position,
                     const Model *first) {
    memset(model, 0, sizeof *model);
    memcpy(model->runtimes, runtimes, sizeof model->runtimes);
    for (size_t i = 0; i < STAGE_COUNT; i++) model->setups[i] = (StageSetup){*settings, position, first ? first->states[i] : NULL};
    return work_try(&model->work, open_stages, model);
}

bool model_open(Model *model, const char *folder, const Runtime *const *runtimes) {
    onnxport_settings settings = onnxport_settings_of(folder);
    return model_open_with(model, &settings, runtimes, -1, NULL);
}

static void run_tensors(void *argument) {
    const TensorRun *run = argument;
    run->model->work.used = 0;
    run->routine(run->model, run->inputs, run->results);
}

static void run_frame(void *argument) {
    const FrameRun *run = argument;
    run->model->work.used = 0;
    bundle_run_frame(run->model, run->frame, run->results);
}

bool model_run_frame(Model *model, const onnxport_frame *frame, Tensor *results) {
    return work_try(&model->work, run_frame, &(FrameRun){model, frame, results});
}

bool model_run(Model *model, const Tensor *inputs, Tensor *results) {
    return work_try(&model->work, run_tensors, &(TensorRun){bundle_run, model, inputs, results});
}

bool model_check(Model *model, const Tensor *inputs, Tensor *outputs) {
    return work_try(&model->work, run_tensors, &(TensorRun){bundle_check, model, inputs, outputs});
}

void model_close(Model *model) {
    for (size_t i = 0; i < STAGE_COUNT; i++) {
        if (model->states[i]) model->runtimes[i]->close(model->states[i]);
        free(model->states[i]);
        model->states[i] = NULL;
    }
    work_free(&model->work);
}

const char *model_class_name(int label) { return label >= 0 && label < BUNDLE_CLASS_COUNT ? CLASS_NAMES[label] : ""; }

const StageSetup *stage_setup(Workspace *work, const Stage *stage) { return &((Model *)work)->setups[stage - STAGES]; }

const onnxport_file *stage_file(Workspace *work, const char *path) {
    const onnxport_settings *settings = &stage_setup(work, STAGES)->settings;
    if (settings->folder) return NULL;
    for (size_t i = 0; i < settings->file_count; i++)
        if (!strcmp(settings->files[i].name, path)) return &settings->files[i];
    work_fail(work, "No file in the settings is called %s. Give each the name that it has in the bundle.", path);
}

void stage_offer_rows(Workspace *work, const Stage *stage, size_t input, InputRows rows) {
    ((Model *)work)->input_rows[stage - STAGES][input] = rows;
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
