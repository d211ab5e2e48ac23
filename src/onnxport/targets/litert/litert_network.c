/* The .tflite of the bundle in LiteRT's C API, on the CPU. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

/* LiteRT's packages have its library without the headers, so the few calls that are needed are declared here.
   Each handle is a pointer, each function returns a status, and 0 is success. */
typedef void *Handle;
typedef struct { int element; unsigned rank : 7, has_strides : 1; int32_t sizes[8]; uint32_t strides[8]; } TensorType;
typedef struct { float scale; int64_t zero_point; } Quantization;
typedef struct { int tag; struct { int type; int64_t value; } setting; } EnvironmentOption;
enum { CPU = 1, PER_TENSOR = 1, INTEGER = 2, LEAST_SEVERITY = 25, ACCELERATORS = 24, ERRORS = 3, READ = 0, WRITE = 1 };

int LiteRtCreateEnvironment(int count, const EnvironmentOption *options, Handle *environment);
int LiteRtCreateModelFromFile(Handle environment, const char *path, Handle *model);
int LiteRtCreateModelFromBuffer(Handle environment, const void *data, size_t size, Handle *model);
int LiteRtCreateOptions(Handle *options);
int LiteRtSetOptionsHardwareAccelerators(Handle options, int accelerators);
int LiteRtCreateOpaqueOptions(const char *name, void *payload, void (*release)(void *), Handle *opaque);
int LiteRtAddOpaqueOptions(Handle options, Handle opaque);
int LiteRtCreateCompiledModel(Handle environment, Handle model, Handle options, Handle *compiled);
int LiteRtGetModelSignature(Handle model, size_t index, Handle *signature);
int LiteRtGetSignatureInputName(Handle signature, size_t index, const char **name);
int LiteRtGetSignatureOutputName(Handle signature, size_t index, const char **name);
int LiteRtGetSignatureInputTensorByIndex(Handle signature, size_t index, Handle *tensor);
int LiteRtGetSignatureOutputTensorByIndex(Handle signature, size_t index, Handle *tensor);
int LiteRtGetCompiledModelInputBufferRequirements(Handle compiled, size_t signature, size_t index, Handle *needs);
int LiteRtGetCompiledModelOutputBufferRequirements(Handle compiled, size_t signature, size_t index, Handle *needs);
int LiteRtGetRankedTensorType(Handle tensor, TensorType *type);
int LiteRtGetQuantizationTypeId(Handle tensor, int *kind);
int LiteRtGetPerTensorQuantization(Handle tensor, Quantization *quantization);
int LiteRtCreateManagedTensorBufferFromRequirements(Handle environment, const TensorType *type, Handle needs, Handle *buffer);
int LiteRtLockTensorBuffer(Handle buffer, void **data, int mode);
int LiteRtUnlockTensorBuffer(Handle buffer);
int LiteRtRunCompiledModel(Handle compiled, size_t signature, size_t input_count, Handle *inputs, size_t output_count,
                           Handle *outputs);
void LiteRtDestroyTensorBuffer(Handle buffer);
void LiteRtDestroyCompiledModel(Handle compiled);
void LiteRtDestroyOptions(Handle options);
void LiteRtDestroyModel(Handle model);
void LiteRtDestroyEnvironment(Handle environment);
/* It is never called. Older libraries lack it, and they take other arguments above, so they must not link. */
void LiteRtGetRuntimeAbiVersion(void);
static void (*const volatile NEEDS_A_NEW_LIBRARY)(void) = LiteRtGetRuntimeAbiVersion;

/* The inputs or the outputs, in the order of the file's signature. */
typedef struct {
    Handle buffers[MOST_PORTS];
    Tensor forms[MOST_PORTS]; /* Without data. */
    size_t ports[MOST_PORTS]; /* The position of each among the stage's. */
} Side;

typedef struct {
    Handle environment, model, options, compiled;
    Side inputs, outputs;
} Network;

typedef struct {
    int (*name)(Handle, size_t, const char **);
    int (*tensor)(Handle, size_t, Handle *);
    int (*needs)(Handle, size_t, size_t, Handle *);
} SideCalls;

/* LiteRT's element types, in the order of Type. */
static const int ELEMENTS[] = {1, 10, 11, 9, 3, 7, 17, 2, 4, 6};

static void check(Workspace *work, const char *function, int status) {
    if (status) work_fail(work, "LiteRT cannot load or run the model: %s gave the status %d.", function, status);
}

#define CALL(function, ...) check(work, #function, function(__VA_ARGS__))

static Tensor form_of(Workspace *work, Handle tensor, const TensorType *type) {
    size_t element = 0, shape[MAX_RANK];
    Quantization quantization = {0, 0};
    int kind;
    while (element < COUNT(ELEMENTS) && ELEMENTS[element] != type->element) element++;
    REQUIRE(work, element < COUNT(ELEMENTS) && type->rank <= MAX_RANK);
    for (int axis = 0; axis < type->rank; axis++) shape[axis] = (size_t)type->sizes[axis];
    Tensor form = tensor_of(NULL, (Type)element, type->rank, shape);
    CALL(LiteRtGetQuantizationTypeId, tensor, &kind);
    if (kind == PER_TENSOR) CALL(LiteRtGetPerTensorQuantization, tensor, &quantization);
    form.scale = quantization.scale;
    form.zero_point = (int32_t)quantization.zero_point;
    return form;
}

static void open_side(Workspace *work, Network *network, Side *side, SideCalls calls, const Port *ports, size_t count) {
    Handle signature, tensor, needs;
    CALL(LiteRtGetModelSignature, network->model, 0, &signature);
    for (size_t i = 0; i < count; i++) {
        const char *name;
        TensorType type;
        size_t port = 0;
        CALL(calls.name, signature, i, &name);
        while (port < count && strcmp(ports[port].name, name)) port++;
        if (port == count) work_fail(work, "The file for LiteRT has a tensor '%s', which this program does not know.", name);
        CALL(calls.tensor, signature, i, &tensor);
        CALL(LiteRtGetRankedTensorType, tensor, &type);
        CALL(calls.needs, network->compiled, 0, i, &needs);
        CALL(LiteRtCreateManagedTensorBufferFromRequirements, network->environment, &type, needs, &side->buffers[i]);
        side->forms[i] = form_of(work, tensor, &type);
        side->ports[i] = port;
    }
}

static void set_threads(Workspace *work, Network *network, int threads) {
    enum { LENGTH = 32 };
    Handle opaque;
    char *text = malloc(LENGTH);
    if (!text) work_fail(work, "There is not enough memory.");
    snprintf(text, LENGTH, "num_threads = %d\n", threads);
    CALL(LiteRtCreateOpaqueOptions, "xnnpack", text, free, &opaque);
    CALL(LiteRtAddOpaqueOptions, network->options, opaque);
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    const EnvironmentOption options[] = {{LEAST_SEVERITY, {INTEGER, ERRORS}}, {ACCELERATORS, {INTEGER, CPU}}};
    const onnxport_file *file = stage_file(work, path);
    int threads = stage_setup(work, stage)->settings.threads;
    (void)NEEDS_A_NEW_LIBRARY;
    CALL(LiteRtCreateEnvironment, COUNT(options), options, &network->environment);
    if (file) CALL(LiteRtCreateModelFromBuffer, network->environment, file->data, file->size, &network->model);
    else CALL(LiteRtCreateModelFromFile, network->environment, path, &network->model);
    CALL(LiteRtCreateOptions, &network->options);
    CALL(LiteRtSetOptionsHardwareAccelerators, network->options, CPU);
    if (threads > 0) set_threads(work, network, threads);
    CALL(LiteRtCreateCompiledModel, network->environment, network->model, network->options, &network->compiled);
    const SideCalls of_inputs = {LiteRtGetSignatureInputName, LiteRtGetSignatureInputTensorByIndex,
                                 LiteRtGetCompiledModelInputBufferRequirements};
    const SideCalls of_outputs = {LiteRtGetSignatureOutputName, LiteRtGetSignatureOutputTensorByIndex,
                                  LiteRtGetCompiledModelOutputBufferRequirements};
    open_side(work, network, &network->inputs, of_inputs, stage->inputs, stage->input_count);
    open_side(work, network, &network->outputs, of_outputs, stage->outputs, stage->output_count);
}

static void feed(Workspace *work, Handle buffer, Tensor form, Tensor value) {
    size_t count = tensor_count(form);
    REQUIRE(work, tensor_count(value) == count);
    if (!form.scale) value = tensor_as(work, value, form.type);
    CALL(LiteRtLockTensorBuffer, buffer, &form.data, WRITE);
    if (form.scale) for (size_t i = 0; i < count; i++) tensor_set(&form, i, tensor_get(&value, i));
    else memcpy(form.data, value.data, tensor_bytes(form));
    CALL(LiteRtUnlockTensorBuffer, buffer);
}

static Tensor read_output(Workspace *work, Handle buffer, Tensor form) {
    void *data;
    form.data = work_take(work, tensor_count(form), type_size(form.type));
    CALL(LiteRtLockTensorBuffer, buffer, &data, READ);
    memcpy(form.data, data, tensor_bytes(form));
    CALL(LiteRtUnlockTensorBuffer, buffer);
    return form;
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    Side *in = &network->inputs, *out = &network->outputs;
    for (size_t i = 0; i < stage->input_count; i++) feed(work, in->buffers[i], in->forms[i], inputs[in->ports[i]]);
    CALL(LiteRtRunCompiledModel, network->compiled, 0, stage->input_count, in->buffers, stage->output_count, out->buffers);
    for (size_t i = 0; i < stage->output_count; i++)
        outputs[out->ports[i]] = read_output(work, out->buffers[i], out->forms[i]);
}

static void close_network(void *state) {
    Network *network = state;
    for (size_t i = 0; i < MOST_PORTS; i++) {
        if (network->inputs.buffers[i]) LiteRtDestroyTensorBuffer(network->inputs.buffers[i]);
        if (network->outputs.buffers[i]) LiteRtDestroyTensorBuffer(network->outputs.buffers[i]);
    }
    if (network->compiled) LiteRtDestroyCompiledModel(network->compiled);
    if (network->options) LiteRtDestroyOptions(network->options);
    if (network->model) LiteRtDestroyModel(network->model);
    if (network->environment) LiteRtDestroyEnvironment(network->environment);
}

const Runtime litert_network = {sizeof(Network), open_network, run_network, close_network};
