/* The .xml and .bin of the bundle in OpenVINO. bundle.h has the device and the properties with which it was checked. */
#include <openvino/c/openvino.h>
#include <stdio.h>
#include <string.h>

#include "files.h"
#include "model.h"

typedef struct {
    ov_core_t *core;
    ov_tensor_t *weights;
    ov_model_t *graph;
    ov_compiled_model_t *compiled;
    ov_infer_request_t *request;
    ov_tensor_t *inputs[MOST_PORTS], *outputs[MOST_PORTS];
} Network;

/* In the order of Type. */
static const ov_element_type_e ELEMENTS[] = {F32, F16, F64, I8, U8, I16, U16, I32, I64, BOOLEAN};

static void check(Workspace *work, ov_status_e status) {
    char cause[400];
    if (status == OK) return;
    const char *message = ov_get_last_err_msg(), *text = message ? message : ov_get_error_info(status);
    size_t length = strlen(text); /* The cause comes last, after the places in OpenVINO that passed it on. */
    snprintf(cause, sizeof cause, "%s", length < sizeof cause ? text : text + length - (sizeof cause - 1));
    ov_free(message);
    work_fail(work, "OpenVINO cannot load or run the model. It says:\n  %s", cause);
}

#define CALL(function, ...) check(work, function(__VA_ARGS__))

static void read_graph(Workspace *work, Network *network, const char *path) {
    const char *weights_path = path_of(work, "%.*s.bin", (int)(strlen(path) - strlen(".xml")), path);
    const onnxport_file *xml = stage_file(work, path);
    if (!xml) {
        CALL(ov_core_read_model, network->core, path, weights_path, &network->graph);
        return;
    }
    const onnxport_file *weights = stage_file(work, weights_path);
    int64_t size = (int64_t)weights->size;
    CALL(ov_tensor_create_from_host_ptr, U8, (ov_shape_t){1, &size}, (void *)weights->data, &network->weights);
    CALL(ov_core_read_model_from_memory_buffer, network->core, xml->data, xml->size, network->weights, &network->graph);
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    const StageSetup *setup = stage_setup(work, stage);
    char threads[16];
    snprintf(threads, sizeof threads, "%d", setup->settings.threads);
    /* The last two are for the CPU, where the contexts of a pool must not all pin their threads to the same cores. */
    ov_property_t properties[] = {OPENVINO_PROPERTIES, {"INFERENCE_NUM_THREADS", threads}, {"ENABLE_CPU_PINNING", "NO"}};
    size_t count = COUNT(properties) - (strcmp(OPENVINO_DEVICE, "CPU") ? 2 : setup->position < 0 ? 1 : 0);
    CALL(ov_core_create, &network->core);
    read_graph(work, network, path);
    CALL(ov_core_compile_model_props, network->core, network->graph, OPENVINO_DEVICE, count, properties, &network->compiled);
    CALL(ov_compiled_model_create_infer_request, network->compiled, &network->request);
}

static Tensor read_output(Workspace *work, ov_tensor_t *value) {
    ov_element_type_e element;
    ov_shape_t sizes = {0};
    size_t type = 0, shape[MAX_RANK];
    void *data;
    CALL(ov_tensor_get_element_type, value, &element);
    CALL(ov_tensor_data, value, &data);
    CALL(ov_tensor_get_shape, value, &sizes);
    int64_t rank = sizes.rank;
    for (int64_t axis = 0; axis < rank && axis < MAX_RANK; axis++) shape[axis] = (size_t)sizes.dims[axis];
    ov_shape_free(&sizes);
    while (type < COUNT(ELEMENTS) && ELEMENTS[type] != element) type++;
    REQUIRE(work, type < COUNT(ELEMENTS) && rank <= MAX_RANK);
    return tensor_of(data ? data : work_take(work, 0, 0), (Type)type, (int)rank, shape); /* An empty one has no data. */
}

static void release_values(Network *network) {
    for (size_t i = 0; i < MOST_PORTS; i++) {
        ov_tensor_free(network->inputs[i]);
        ov_tensor_free(network->outputs[i]);
        network->inputs[i] = network->outputs[i] = NULL;
    }
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    release_values(network);
    for (size_t i = 0; i < stage->input_count; i++) {
        Tensor input = tensor_as(work, inputs[i], stage->inputs[i].type);
        int64_t sizes[MAX_RANK];
        for (int axis = 0; axis < input.rank; axis++) sizes[axis] = (int64_t)input.shape[axis];
        CALL(ov_tensor_create_from_host_ptr, ELEMENTS[input.type], (ov_shape_t){input.rank, sizes}, input.data,
             &network->inputs[i]);
        CALL(ov_infer_request_set_tensor, network->request, stage->inputs[i].name, network->inputs[i]);
    }
    CALL(ov_infer_request_infer, network->request);
    for (size_t i = 0; i < stage->output_count; i++) {
        CALL(ov_infer_request_get_tensor, network->request, stage->outputs[i].name, &network->outputs[i]);
        outputs[i] = read_output(work, network->outputs[i]);
    }
}

static void close_network(void *state) {
    Network *network = state;
    release_values(network);
    ov_infer_request_free(network->request);
    ov_compiled_model_free(network->compiled);
    ov_model_free(network->graph);
    ov_tensor_free(network->weights);
    ov_core_free(network->core);
}

const Runtime openvino_network = {sizeof(Network), open_network, run_network, close_network};
