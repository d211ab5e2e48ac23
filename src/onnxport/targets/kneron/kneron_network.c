/* The compiled model on a Kneron device, through Kneron PLUS.

   The processing steps have resized and padded the picture, so the device must do neither: by default it would pad at the
   corner. It only normalises, in the mode that bundle.h names. */
#include <kp_core.h>
#include <kp_inference.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define TIMEOUT_MILLISECONDS 10000
#define SCALE_TOLERANCE 0.01 /* About one step of a signed byte. */

typedef struct {
    kp_device_group_t device;
    kp_model_nef_descriptor_t file;
    bool has_model;
    uint32_t nodes[MOST_PORTS]; /* For each output, its place in the compiled model. */
} Network;

static void check(Workspace *work, const char *function, int code) {
    if (code != KP_SUCCESS)
        work_fail(work, "%s failed with code %d. Kneron PLUS says:\n  %s", function, code, kp_error_string(code));
}

#define CALL(function, ...) check(work, #function, function(network->device, __VA_ARGS__))

/* The compiler may reorder the outputs. Where it has also dropped their names, only the order is left. */
static uint32_t node_of(const kp_single_model_descriptor_t *model, const char *name, uint32_t position) {
    for (uint32_t node = 0; node < model->output_nodes_num; node++)
        if (model->output_nodes[node].name && !strcmp(model->output_nodes[node].name, name)) return node;
    return position;
}

/* The device only shifts the pixels. The compiled model's own scale must do the rest of the normalisation. */
static void check_scale(Workspace *work, const kp_tensor_descriptor_t *node, const char *path) {
    kp_quantization_parameters_v1_t parameters = node->quantization_parameters.quantization_parameters_data.v1;
    for (uint32_t i = 0; i < parameters.quantized_fixed_point_descriptor_num; i++) {
        const kp_quantized_fixed_point_descriptor_t *each = &parameters.quantized_fixed_point_descriptor[i];
        double scale = each->scale.scale_float32;
        if (each->scale_dtype != KP_DTYPE_FLOAT32 || fabs(ldexp(scale, each->radix - INPUT_RADIX) - 1) > SCALE_TOLERANCE)
            work_fail(work, "%s takes its input with scale %g and radix %d, and the device gives scale 1 and radix %d.\n"
                      "  Compile it again. Prepare the calibration pictures as the manifest says, with some black and some "
                      "white in them.", path, scale, (int)each->radix, INPUT_RADIX);
    }
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    int any_port = 0, code = KP_SUCCESS;
    const onnxport_file *given = stage_file(work, path);
    REQUIRE(work, !given || given->size <= INT_MAX);
    network->device = kp_connect_devices(1, &any_port, &code);
    check(work, "kp_connect_devices", code);
    if (!network->device) work_fail(work, "No Kneron device was found. Connect one over USB.");
    kp_set_timeout(network->device, TIMEOUT_MILLISECONDS);
    if (getenv("KNERON_SCPU_FIRMWARE"))
        CALL(kp_load_firmware_from_file, getenv("KNERON_SCPU_FIRMWARE"), getenv("KNERON_NCPU_FIRMWARE"));
    if (given) CALL(kp_load_model, (void *)given->data, (int)given->size, &network->file);
    else CALL(kp_load_model_from_file, path, &network->file);
    network->has_model = true;
    const kp_single_model_descriptor_t *model = network->file.models;
    if (network->file.num_models != 1 || model->input_nodes_num != stage->input_count ||
        model->output_nodes_num != stage->output_count || stage->input_count > KP_MAX_INPUT_NODE_COUNT)
        work_fail(work, "%s is not the model that this program was written for. Compile the bundle's file alone.", path);
    for (uint32_t i = 0; i < model->input_nodes_num; i++) check_scale(work, &model->input_nodes[i], path);
    for (uint32_t i = 0; i < stage->output_count; i++) network->nodes[i] = node_of(model, stage->outputs[i].name, i);
}

/* The device has no format with three bytes a pixel. It hands the channels on in the order in which they come. */
static kp_generic_input_node_image_t image_of(Workspace *work, Tensor pixels) {
    size_t channels = pixels.shape[3], count = pixels.shape[1] * pixels.shape[2], size = channels == 1 ? 1 : 4;
    uint8_t *bytes = work_take_zeros(work, count, size);
    for (size_t i = 0; i < count; i++) {
        for (size_t c = 0, from = i * channels; c < channels; c++, from++)
            bytes[i * size + c] = pixels.type == TYPE_UINT8 ? ((uint8_t *)pixels.data)[from]
                                                            : (uint8_t)fmin(fmax(rint(tensor_get(&pixels, from)), 0), 255);
    }
    return (kp_generic_input_node_image_t){
        .width = (uint32_t)pixels.shape[2], .height = (uint32_t)pixels.shape[1], .image_buffer = bytes,
        .image_format = channels == 1 ? KP_IMAGE_FORMAT_RAW8 : KP_IMAGE_FORMAT_RGBA8888,
        .resize_mode = KP_RESIZE_DISABLE, .padding_mode = KP_PADDING_DISABLE, .normalize_mode = NORMALIZE_MODE};
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    const kp_single_model_descriptor_t *model = network->file.models;
    kp_generic_image_inference_desc_t request = {.model_id = model->id, .num_input_node_image = model->input_nodes_num};
    kp_generic_image_inference_result_header_t header;
    uint8_t *raw = work_take(work, model->max_raw_out_size, 1);
    for (size_t i = 0; i < stage->input_count; i++) request.input_node_image_list[i] = image_of(work, inputs[i]);
    CALL(kp_generic_image_inference_send, &request);
    CALL(kp_generic_image_inference_receive, &header, raw, model->max_raw_out_size);
    for (size_t i = 0; i < stage->output_count; i++) {
        outputs[i] = tensor_for(work, &stage->outputs[i], TYPE_FLOAT32);
        kp_inf_float_node_output_t *node =
            kp_generic_inference_retrieve_float_node(network->nodes[i], raw, OUTPUT_ORDER);
        bool fits = node && node->num_data == tensor_count(outputs[i]);
        if (fits) memcpy(outputs[i].data, node->data, tensor_bytes(outputs[i]));
        if (node) kp_release_float_node_output(node);
        if (!fits)
            work_fail(work, "The device did not return '%s' in the size that the bundle has. Compile the bundle's file.",
                      stage->outputs[i].name);
    }
}

static void close_network(void *state) {
    Network *network = state;
    if (network->has_model) kp_release_model_nef_descriptor(&network->file);
    if (network->device) kp_disconnect_devices(network->device);
}

const Runtime kneron_network = {sizeof(Network), open_network, run_network, close_network};
