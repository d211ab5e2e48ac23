/* The .param and .bin of the bundle in ncnn, through its C interface. */
#define _POSIX_C_SOURCE 200809L

#include <c_api.h>
#include <stdio.h>
#include <string.h>

#include "files.h"
#include "model.h"

#define NO_BATCH (-1)

typedef struct {
    ncnn_net_t net;
    ncnn_extractor_t extractor;
    ncnn_mat_t inputs[MOST_PORTS], outputs[MOST_PORTS];
} Network;

/* A Mat holds its batch apart from its other axes. These say which axis of each port that is. */
static const int INPUT_BATCHES[] = INPUT_BATCH_AXES, OUTPUT_BATCHES[] = OUTPUT_BATCH_AXES;

/* ncnn's own loaders for memory take no size, and would read past the end of a file that is cut short. */
static void load(Workspace *work, ncnn_net_t net, const char *path, int (*from)(ncnn_net_t, ncnn_datareader_t)) {
    const onnxport_file *given = stage_file(work, path);
    FILE *file = given ? fmemopen((void *)given->data, given->size, "rb") : fopen(path, "rb");
    if (!file) work_fail(work, "%s cannot be read. Name the folder of the bundle.", path);
    ncnn_datareader_t reader = ncnn_datareader_create_from_stdio(file);
    int code = from(net, reader);
    ncnn_datareader_destroy(reader);
    fclose(file);
    if (code) work_fail(work, "ncnn refused %s. The lines above hold the cause that it gives.", path);
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    int threads = stage_setup(work, stage)->settings.threads;
    network->net = ncnn_net_create();
    ncnn_option_t options = ncnn_net_get_option(network->net);
    /* On ARM, ncnn computes in fp16 by default. An fp32 bundle was not checked for that. */
    ncnn_option_set_use_fp16_packed(options, ALLOWS_FP16);
    ncnn_option_set_use_fp16_storage(options, ALLOWS_FP16);
    ncnn_option_set_use_fp16_arithmetic(options, ALLOWS_FP16);
    if (threads) ncnn_option_set_num_threads(options, threads);
    load(work, network->net, path, ncnn_net_load_param_datareader);
    const char *weights = path_of(work, "%.*s.bin", (int)(strlen(path) - strlen(".param")), path);
    load(work, network->net, weights, ncnn_net_load_model_datareader);
}

static ncnn_mat_t new_mat(Workspace *work, Tensor tensor, int batch_axis) {
    int sides[MAX_RANK] = {1}, rank = 0, batch = batch_axis == NO_BATCH ? 1 : (int)tensor.shape[batch_axis];
    for (int axis = 0; axis < tensor.rank; axis++)
        if (axis != batch_axis) sides[rank++] = (int)tensor.shape[axis];
    REQUIRE(work, rank <= 4 && type_size(tensor.type) == 4);
    switch (rank) {
    case 4: return ncnn_mat_create_4d_batch(sides[3], sides[2], sides[1], sides[0], batch, NULL);
    case 3: return ncnn_mat_create_3d_batch(sides[2], sides[1], sides[0], batch, NULL);
    case 2: return ncnn_mat_create_2d_batch(sides[1], sides[0], batch, NULL);
    default: return ncnn_mat_create_1d_batch(sides[0], batch, NULL);
    }
}

static size_t channel_length(ncnn_mat_t mat) {
    return (size_t)ncnn_mat_get_w(mat) * (size_t)ncnn_mat_get_h(mat) * (size_t)ncnn_mat_get_d(mat);
}

/* Between a dense tensor and a Mat, which has gaps after its channels. */
static void copy_values(Workspace *work, Tensor tensor, int batch_axis, ncnn_mat_t mat, bool into_mat) {
    size_t count = tensor_count(tensor), channel = channel_length(mat);
    Along batch = batch_axis == NO_BATCH ? (Along){0, 1, 1, count} : tensor_along(work, tensor, batch_axis);
    REQUIRE(work, ncnn_mat_get_data(mat) && ncnn_mat_get_elemsize(mat) == 4 && ncnn_mat_get_elempack(mat) == 1);
    REQUIRE(work, (size_t)ncnn_mat_get_n(mat) == batch.length);
    REQUIRE(work, batch.length * (size_t)ncnn_mat_get_c(mat) * channel == count);
    for (size_t item = 0; item < batch.length; item++) {
        for (size_t done = 0, length; done < batch.outer * batch.inner; done += length) {
            size_t in_mat = done % channel, in_tensor = done % batch.inner;
            length = channel - in_mat < batch.inner - in_tensor ? channel - in_mat : batch.inner - in_tensor;
            float *theirs = (float *)ncnn_mat_get_batch_data(mat, (int)item) + done / channel * ncnn_mat_get_cstep(mat) + in_mat;
            float *ours = (float *)tensor.data + (done / batch.inner * batch.length + item) * batch.inner + in_tensor;
            memcpy(into_mat ? theirs : ours, into_mat ? ours : theirs, length * sizeof(float));
        }
    }
}

/* A Mat may lack axes of size 1, as after a global pool. So its shape counts only where the port has none. */
static Tensor output_for(Workspace *work, const Port *port, int batch_axis, ncnn_mat_t mat) {
    bool is_fixed = port->rank >= 0;
    for (int axis = 0; axis < port->rank; axis++) is_fixed &= port->shape[axis] >= 0;
    if (is_fixed) return tensor_for(work, port, TYPE_FLOAT32);
    int dims = ncnn_mat_get_dims(mat), rank = 0;
    int sides[] = {ncnn_mat_get_c(mat), dims == 4 ? ncnn_mat_get_d(mat) : ncnn_mat_get_c(mat), ncnn_mat_get_h(mat),
                   ncnn_mat_get_w(mat)};
    size_t shape[MAX_RANK];
    for (int side = 4 - dims; side <= 4; side++) {
        if (rank == batch_axis) shape[rank++] = (size_t)ncnn_mat_get_n(mat);
        if (side < 4) shape[rank++] = (size_t)sides[side];
    }
    return tensor_new(work, TYPE_FLOAT32, rank, shape);
}

static void release_run(Network *network) {
    if (network->extractor) ncnn_extractor_destroy(network->extractor);
    network->extractor = NULL;
    for (size_t i = 0; i < MOST_PORTS; i++) {
        if (network->outputs[i]) ncnn_mat_destroy(network->outputs[i]);
        network->outputs[i] = NULL;
    }
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    release_run(network);
    network->extractor = ncnn_extractor_create(network->net);
    for (size_t i = 0; i < stage->input_count; i++) {
        Tensor input = tensor_as(work, inputs[i], stage->inputs[i].type);
        if (!network->inputs[i]) network->inputs[i] = new_mat(work, input, INPUT_BATCHES[i]);
        copy_values(work, input, INPUT_BATCHES[i], network->inputs[i], true);
        if (ncnn_extractor_input(network->extractor, stage->inputs[i].name, network->inputs[i]))
            work_fail(work, "The model has no input '%s'. Run `onnxport code` again.", stage->inputs[i].name);
    }
    for (size_t i = 0; i < stage->output_count; i++) {
        const Port *port = &stage->outputs[i];
        int code = ncnn_extractor_extract(network->extractor, port->name, &network->outputs[i]);
        if (code || !ncnn_mat_get_data(network->outputs[i]))
            work_fail(work, "ncnn did not compute '%s' (code %d). The lines above hold its cause.", port->name, code);
        outputs[i] = output_for(work, port, OUTPUT_BATCHES[i], network->outputs[i]);
        copy_values(work, outputs[i], OUTPUT_BATCHES[i], network->outputs[i], false);
    }
}

static void close_network(void *state) {
    Network *network = state;
    release_run(network);
    for (size_t i = 0; i < MOST_PORTS; i++)
        if (network->inputs[i]) ncnn_mat_destroy(network->inputs[i]);
    if (network->net) ncnn_net_destroy(network->net);
}

const Runtime ncnn_network = {sizeof(Network), open_network, run_network, close_network};
