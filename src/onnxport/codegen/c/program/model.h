/* The bundle as your program uses it:

       Model model;
       Tensor results[RESULT_COUNT], picture = tensor_of(rgb, TYPE_UINT8, SHAPE(1, height, width, 3));
       if (!model_open(&model, "folder", RUNTIMES) || !model_run(&model, &picture, results)) puts(model.work.error);
       model_close(&model);

   One Model serves one thread. */
#ifndef MODEL_H
#define MODEL_H

#include "bundle.h"
#include "tensor.h"

/* A dynamic dimension is -1, and so is a rank that is not known. */
typedef struct { const char *name; Type type; int rank; long shape[MAX_RANK]; } Port;
/* One file of the bundle. */
typedef struct { const char *file; size_t input_count; const Port *inputs; size_t output_count; const Port *outputs; } Stage;

/* A runtime's calls. They report an error with work_fail. `state` is `state_size` bytes that start as zeros, and `close`
   is called even if `open` failed. The outputs of `run` must stay valid until its next call. */
typedef struct Runtime {
    size_t state_size;
    void (*open)(Workspace *work, void *state, const Stage *stage, const char *path);
    void (*run)(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs);
    void (*close)(void *state);
} Runtime;

typedef struct {
    Workspace work;
    const Runtime *runtimes[STAGE_COUNT];
    void *states[STAGE_COUNT];
} Model;

/* These return false on an error, with its cause in `model->work.error`. `runtimes` has one for each stage. */
bool model_open(Model *model, const char *folder, const Runtime *const *runtimes);
/* The results stay valid until the next run. Read them with tensor_get, since they may still be quantised. */
bool model_run(Model *model, const Tensor *inputs, Tensor *results);
/* From a stored sample to the outputs that `onnxport verify --device-outputs` judges. */
bool model_check(Model *model, const Tensor *inputs, Tensor *outputs);
void model_close(Model *model);

/* What bundle.c defines. */
typedef enum { INPUT_IMAGE, INPUT_POINTS, INPUT_AUDIO, INPUT_TENSOR } InputKind;
typedef struct { InputKind kind; size_t columns, rate; } Input;
extern const Stage STAGES[STAGE_COUNT];
extern const Input INPUTS[INPUT_COUNT];
extern const char *const RESULT_NAMES[RESULT_COUNT];
extern const char *const CLASS_NAMES[]; /* It ends with NULL. */
void bundle_run(Model *model, const Tensor *inputs, Tensor *results);
void bundle_check(Model *model, const Tensor *inputs, Tensor *results);

/* For bundle.c and the runtimes. */
void run_stage(Model *model, size_t index, Tensors inputs, Tensor **outputs);
/* A tensor with the port's shape, which must have no dynamic dimension. Its values are not set. */
Tensor tensor_for(Workspace *work, const Port *port, Type type);

#endif
