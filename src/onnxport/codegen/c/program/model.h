/* The bundle on plain tensors, with runtimes that you can replace. The header in include/ has frames and typed results.

       Model model;
       Tensor results[RESULT_COUNT], picture = tensor_of(rgb, TYPE_UINT8, SHAPE(1, height, width, 3));
       if (!model_open(&model, "folder", RUNTIMES) || !model_run(&model, &picture, results)) puts(model.work.error);
       model_close(&model);

   One Model serves one thread. */
#ifndef MODEL_H
#define MODEL_H

#include "symbols.h"

#ifdef __cplusplus
extern "C" {
#endif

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

/* How a runtime is to open its stage. */
typedef struct {
    onnxport_settings settings;
    int position; /* In a pool, or -1. */
    void *first;  /* The state of this stage in the pool's first context, whose weights it may share. Or NULL. */
} StageSetup;

typedef struct {
    Workspace work; /* It comes first, so a runtime's workspace leads back to its model. */
    const Runtime *runtimes[STAGE_COUNT];
    void *states[STAGE_COUNT];
    StageSetup setups[STAGE_COUNT];
    InputRows input_rows[STAGE_COUNT][MOST_PORTS];
} Model;

/* These return false on an error, with its cause in `model->work.error`. `runtimes` has one for each stage. */
bool model_open(Model *model, const char *folder, const Runtime *const *runtimes);
bool model_open_with(Model *model, const onnxport_settings *settings, const Runtime *const *runtimes, int position,
                     const Model *first);
/* The results stay valid until the next run. Read them with tensor_get, since they may still be quantised. */
bool model_run(Model *model, const Tensor *inputs, Tensor *results);
bool model_run_frame(Model *model, const onnxport_frame *frame, Tensor *results);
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
#if STATE_COUNT
void bundle_fresh_state(Model *model, Tensor *results);
/* The state follows both the inputs and the results. It may be changed in place. */
void bundle_feed(Model *model, const Tensor *inputs, Tensor *results);
#endif
void bundle_run_frame(Model *model, const onnxport_frame *frame, Tensor *results);
onnxport_placement bundle_place(Workspace *work, Tensor outline);

/* For bundle.c and the runtimes. */
void run_stage(Model *model, size_t index, Tensors inputs, Tensor **outputs);
/* A tensor with the port's shape, which must have no dynamic dimension. Its values are not set. */
Tensor tensor_for(Workspace *work, const Port *port, Type type);

/* For a runtime's `open`. */
const StageSetup *stage_setup(Workspace *work, const Stage *stage);
/* The file in memory that stands for `path`. It is NULL if the model is opened from a folder. */
const onnxport_file *stage_file(Workspace *work, const char *path);
/* Lets a frame be written straight into the runtime's buffer for a uint8 NHWC input. `run` then gets that address. */
void stage_offer_rows(Workspace *work, const Stage *stage, size_t input, InputRows rows);

#ifdef __cplusplus
}
#endif

#endif
