/* One file of the bundle in onnxruntime. */
#define _POSIX_C_SOURCE 200809L

#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

typedef struct {
    const OrtApi *api;
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    OrtMemoryInfo *memory;
    OrtTensorTypeAndShapeInfo *shape;
    OrtValue *inputs[MOST_PORTS], *outputs[MOST_PORTS];
} Network;

/* In the order of Type. */
static const ONNXTensorElementDataType ELEMENTS[] = {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,  ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8,   ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,   ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,   ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,
};

static void check(Workspace *work, const Network *network, OrtStatus *status) {
    char cause[400];
    if (!status) return;
    snprintf(cause, sizeof cause, "%s", network->api->GetErrorMessage(status));
    network->api->ReleaseStatus(status);
    work_fail(work, "onnxruntime cannot load or run the model. It says:\n  %s", cause);
}

#define CALL(function, ...) check(work, network, network->api->function(__VA_ARGS__))

static void release_values(Network *network) {
    for (size_t i = 0; i < MOST_PORTS; i++) {
        network->api->ReleaseValue(network->inputs[i]);
        network->api->ReleaseValue(network->outputs[i]);
        network->inputs[i] = network->outputs[i] = NULL;
    }
}

static void open_from_memory(Workspace *work, Network *network, const onnxport_file *graph, onnxport_settings settings) {
    const char **names = work_take(work, settings.file_count, sizeof *names);
    char **contents = work_take(work, settings.file_count, sizeof *contents);
    size_t *sizes = work_take(work, settings.file_count, sizeof *sizes);
    for (size_t i = 0; i < settings.file_count; i++) { /* Any of them may hold the graph's weights. */
        names[i] = settings.files[i].name;
        contents[i] = (char *)settings.files[i].data;
        sizes[i] = settings.files[i].size;
    }
    CALL(AddExternalInitializersFromFilesInMemory, network->options, names, contents, sizes, settings.file_count);
    CALL(CreateSessionFromArray, network->environment, graph->data, graph->size, network->options, &network->session);
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    onnxport_settings settings = stage_setup(work, stage)->settings;
    const onnxport_file *graph = stage_file(work, path);
    if (setenv("ORT_DISABLE_TELEMETRY", "1", 0)) work_fail(work, "There is not enough memory.");
    if (!(network->api = OrtGetApiBase()->GetApi(ORT_API_VERSION)))
        work_fail(work, "onnxruntime %s is older than its header. Use both from one release.",
                  OrtGetApiBase()->GetVersionString());
    CALL(CreateEnv, ORT_LOGGING_LEVEL_ERROR, "model", &network->environment);
    CALL(DisableTelemetryEvents, network->environment);
    CALL(CreateSessionOptions, &network->options);
    /* OPTIMIZE is false for a file that failed its check with the optimiser on. */
    CALL(SetSessionGraphOptimizationLevel, network->options, OPTIMIZE ? ORT_ENABLE_ALL : ORT_DISABLE_ALL);
    CALL(SetIntraOpNumThreads, network->options, settings.threads);
    if (graph) open_from_memory(work, network, graph, settings);
    else CALL(CreateSession, network->environment, path, network->options, &network->session);
    CALL(CreateCpuMemoryInfo, OrtArenaAllocator, OrtMemTypeDefault, &network->memory);
}

static Tensor read_output(Workspace *work, Network *network, OrtValue *value, const Port *port) {
    ONNXTensorElementDataType element;
    int64_t sizes[MAX_RANK];
    size_t rank, shape[MAX_RANK];
    void *data;
    network->api->ReleaseTensorTypeAndShapeInfo(network->shape);
    network->shape = NULL;
    CALL(GetTensorTypeAndShape, value, &network->shape);
    CALL(GetTensorElementType, network->shape, &element);
    CALL(GetDimensionsCount, network->shape, &rank);
    REQUIRE(work, element == ELEMENTS[port->type] && rank <= MAX_RANK);
    CALL(GetDimensions, network->shape, sizes, rank);
    CALL(GetTensorMutableData, value, &data);
    for (size_t axis = 0; axis < rank; axis++) shape[axis] = (size_t)sizes[axis];
    return tensor_of(data ? data : work_take(work, 0, 0), port->type, (int)rank, shape); /* An empty one has no data. */
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    const char *input_names[MOST_PORTS], *output_names[MOST_PORTS];
    release_values(network);
    for (size_t i = 0; i < stage->input_count; i++) {
        Tensor input = tensor_as(work, inputs[i], stage->inputs[i].type);
        int64_t shape[MAX_RANK];
        for (int axis = 0; axis < input.rank; axis++) shape[axis] = (int64_t)input.shape[axis];
        CALL(CreateTensorWithDataAsOrtValue, network->memory, input.data, tensor_bytes(input), shape, (size_t)input.rank,
             ELEMENTS[input.type], &network->inputs[i]);
        input_names[i] = stage->inputs[i].name;
    }
    for (size_t i = 0; i < stage->output_count; i++) output_names[i] = stage->outputs[i].name;
    CALL(Run, network->session, NULL, input_names, (const OrtValue *const *)network->inputs, stage->input_count,
         output_names, stage->output_count, network->outputs);
    for (size_t i = 0; i < stage->output_count; i++)
        outputs[i] = read_output(work, network, network->outputs[i], &stage->outputs[i]);
}

static void close_network(void *state) {
    Network *network = state;
    if (!network->api) return;
    release_values(network);
    network->api->ReleaseTensorTypeAndShapeInfo(network->shape);
    network->api->ReleaseMemoryInfo(network->memory);
    network->api->ReleaseSession(network->session);
    network->api->ReleaseSessionOptions(network->options);
    network->api->ReleaseEnv(network->environment);
}

const Runtime onnxruntime_network = {sizeof(Network), open_network, run_network, close_network};
