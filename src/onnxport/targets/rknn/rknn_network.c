/* One file of the bundle on a Rockchip NPU. The NPU applies the mean and std, and takes pictures as NHWC uint8.

   With ZERO_COPY, the program shares its buffers with the NPU, and reads and writes them in the NPU's own layouts. The
   RV1103, RV1106 and RK2118 have no other way. int8 outputs stay int8 in both forms: the steps dequantise them. */
#include <math.h>
#include <rknn_api.h>
#include <string.h>

#include "model.h"

typedef struct { rknn_tensor_attr attributes; rknn_tensor_mem *memory; } Binding;
typedef struct {
    rknn_context context;
    bool is_open;
    Binding inputs[MOST_PORTS], outputs[MOST_PORTS];
} Network;

/* Where a value lies in a buffer of the NPU. NC1HWC2 has the channels in blocks, and NHWC is one block of them all. */
typedef struct { size_t channels, cells, width, pitch, plane, blocks, block; } Packing;

static void check(Workspace *work, const char *function, int code) {
    if (code < 0) work_fail(work, "%s failed with code %d. The lines above hold the cause that RKNN gives.", function, code);
}

#define CALL(function, ...) check(work, #function, function(network->context, __VA_ARGS__))

/* In the order of Type, which has one that the NPU lacks. */
static const rknn_tensor_type ELEMENTS[] = {
    RKNN_TENSOR_FLOAT32, RKNN_TENSOR_FLOAT16, RKNN_TENSOR_TYPE_MAX, RKNN_TENSOR_INT8,  RKNN_TENSOR_UINT8,
    RKNN_TENSOR_INT16,   RKNN_TENSOR_UINT16,  RKNN_TENSOR_INT32,    RKNN_TENSOR_INT64, RKNN_TENSOR_BOOL,
};

/* A buffer of `bytes` as a row of values, with their scale. */
static Tensor values_in(Workspace *work, void *data, size_t bytes, const rknn_tensor_attr *attributes) {
    size_t type = 0;
    while (type < COUNT(ELEMENTS) && ELEMENTS[type] != attributes->type) type++;
    REQUIRE(work, type < COUNT(ELEMENTS));
    Tensor values = tensor_of(data, (Type)type, SHAPE(bytes / type_size((Type)type)));
    if (type > TYPE_FLOAT64 && type < TYPE_INT64 && attributes->qnt_type == RKNN_TENSOR_QNT_AFFINE_ASYMMETRIC) {
        values.scale = attributes->scale;
        values.zero_point = attributes->zp;
    } else if (type > TYPE_FLOAT64 && type < TYPE_INT64 && attributes->qnt_type == RKNN_TENSOR_QNT_DFP) {
        values.scale = ldexpf(1, -attributes->fl);
    }
    return values;
}

static size_t place_of(Packing packing, size_t n, size_t channel, size_t cell) {
    size_t plane = n * packing.blocks + channel / packing.block;
    size_t position = cell / packing.width * packing.pitch + cell % packing.width;
    return (plane * packing.plane + position) * packing.block + channel % packing.block;
}

/* For a tensor of `count` values, in a buffer of `room`. */
static Packing packing_of(Workspace *work, const rknn_tensor_attr *attributes, size_t batch, size_t channels,
                          size_t count, size_t room) {
    const uint32_t *dims = attributes->dims;
    REQUIRE(work, count > 0);
    size_t cells = count / batch / channels;
    Packing packing = {channels, cells, cells, cells, cells, channels, 1};
    if (attributes->fmt == RKNN_TENSOR_NC1HWC2 && attributes->n_dims == 5)
        packing = (Packing){channels, cells, dims[3], dims[3], (size_t)dims[2] * dims[3], dims[1], dims[4]};
    else if (attributes->fmt == RKNN_TENSOR_NHWC && attributes->n_dims == 4)
        packing = (Packing){channels, cells, dims[2], dims[2], (size_t)dims[1] * dims[2], 1, dims[3]};
    REQUIRE(work, packing.width > 0 && packing.blocks * packing.block >= channels && packing.plane >= cells);
    size_t padded = packing.plane / packing.width * attributes->w_stride;
    if (attributes->w_stride > packing.width && batch * packing.blocks * padded * packing.block <= room) {
        packing.pitch = attributes->w_stride;
        packing.plane = padded;
    }
    REQUIRE(work, place_of(packing, batch - 1, channels - 1, cells - 1) < room);
    return packing;
}

/* The output in the layout of its port, with the NPU's type and scale unless it holds whole numbers. */
static Tensor unpack(Workspace *work, const Port *port, const rknn_tensor_attr *attributes, Tensor packed) {
    Tensor output = tensor_for(work, port, packed.type);
    size_t batch = port->rank > 1 ? output.shape[0] : 1, channels = port->rank ? output.shape[port->rank > 1] : 1;
    size_t size = type_size(packed.type), count = tensor_count(output);
    Packing packing = packing_of(work, attributes, batch, channels, count, packed.shape[0]);
    char *to = output.data;
    for (size_t plane = 0; plane < batch * channels; plane++) {
        for (size_t cell = 0; cell < packing.cells; cell += packing.width) {
            const char *from = (char *)packed.data + size * place_of(packing, plane / channels, plane % channels, cell);
            size_t length = packing.cells - cell < packing.width ? packing.cells - cell : packing.width;
            if (packing.block == 1) memcpy(to, from, length * size);
            else if (size == 1) for (size_t x = 0; x < length; x++) to[x] = from[x * packing.block];
            else for (size_t x = 0; x < length; x++) memcpy(to + x * size, from + x * packing.block * size, size);
            to += length * size;
        }
    }
    output.scale = packed.scale;
    output.zero_point = packed.zero_point;
    if (port->type <= TYPE_FLOAT64) return output;
    Tensor whole = tensor_for(work, port, port->type);
    for (size_t i = 0; i < count; i++) tensor_set(&whole, i, rint(tensor_get(&output, i)));
    return whole;
}

#if ZERO_COPY

static void bind(Workspace *work, Network *network, Binding *binding, const Port *input) {
    rknn_tensor_attr *attributes = &binding->attributes;
    CALL(rknn_query, input ? RKNN_QUERY_NATIVE_INPUT_ATTR : RKNN_QUERY_NATIVE_OUTPUT_ATTR, attributes, sizeof *attributes);
    if (input && input->type == TYPE_UINT8 && input->rank == 4) { /* The NPU then normalises and quantises. */
        attributes->type = RKNN_TENSOR_UINT8;
        attributes->fmt = RKNN_TENSOR_NHWC;
    } else if (input) {
        attributes->pass_through = 1;
    }
    if (!(binding->memory = rknn_create_mem(network->context, attributes->size_with_stride)))
        work_fail(work, "The NPU has no memory for a tensor of %u bytes.", (unsigned)attributes->size_with_stride);
    memset(binding->memory->virt_addr, 0, attributes->size_with_stride);
    CALL(rknn_set_io_mem, binding->memory, attributes);
}

static Tensor shared_values(Workspace *work, const Binding *binding) {
    return values_in(work, binding->memory->virt_addr, binding->attributes.size_with_stride, &binding->attributes);
}

/* Where the NPU holds a picture as plain rows, a camera's frame is resized straight into them. */
static void offer_rows(Workspace *work, const Stage *stage, size_t index, const Binding *binding) {
    const long *shape = stage->inputs[index].shape;
    if (binding->attributes.pass_through || shape[0] != 1 || shape[1] < 1 || shape[2] < 1 || shape[3] < 1) return;
    size_t height = (size_t)shape[1], width = (size_t)shape[2], channels = (size_t)shape[3];
    Packing packing = packing_of(work, &binding->attributes, 1, channels, height * width * channels,
                                 binding->attributes.size_with_stride);
    if (packing.block == channels && packing.width == width)
        stage_offer_rows(work, stage, index, (InputRows){binding->memory->virt_addr, packing.pitch * channels, height});
}

static void pack(Workspace *work, const Binding *binding, Tensor input) {
    if (input.data == binding->memory->virt_addr) return;
    Tensor packed = shared_values(work, binding);
    bool is_pixels = !binding->attributes.pass_through, is_nhwc = input.rank == 4;
    size_t batch = input.rank > 1 ? input.shape[0] : 1, count = tensor_count(input);
    size_t channels = input.shape[is_nhwc ? 3 : input.rank > 1];
    Packing packing = packing_of(work, &binding->attributes, batch, channels, count, packed.shape[0]);
    if (is_pixels) packed.scale = 0;
    if (is_pixels && input.type == TYPE_UINT8 && packing.block == channels && packing.width == input.shape[2]) {
        for (size_t row = 0, bytes = packing.width * channels; row * bytes < count; row++) {
            size_t place = place_of(packing, row / input.shape[1], 0, row % input.shape[1] * packing.width);
            memcpy((char *)packed.data + place, (char *)input.data + row * bytes, bytes);
        }
        return;
    }
    for (size_t i = 0, each = count / batch; i < count; i++) {
        size_t channel = is_nhwc ? i % channels : i % each / packing.cells;
        size_t cell = is_nhwc ? i % each / channels : i % packing.cells;
        double value = tensor_get(&input, i);
        tensor_set(&packed, place_of(packing, i / each, channel, cell), is_pixels ? rint(value) : value);
    }
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    for (size_t i = 0; i < stage->input_count; i++) pack(work, &network->inputs[i], inputs[i]);
    CALL(rknn_run, NULL);
    for (size_t i = 0; i < stage->output_count; i++) {
        const Binding *binding = &network->outputs[i];
        outputs[i] = unpack(work, &stage->outputs[i], &binding->attributes, shared_values(work, binding));
    }
}

#else

static void bind(Workspace *work, Network *network, Binding *binding, const Port *input) {
    rknn_tensor_attr *attributes = &binding->attributes;
    CALL(rknn_query, input ? RKNN_QUERY_INPUT_ATTR : RKNN_QUERY_OUTPUT_ATTR, attributes, sizeof *attributes);
    attributes->w_stride = 0; /* The runtime adds and removes any padding. */
    if (attributes->type != RKNN_TENSOR_INT8) attributes->type = RKNN_TENSOR_FLOAT32;
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    rknn_input fed[MOST_PORTS];
    rknn_output returned[MOST_PORTS];
    for (size_t i = 0; i < stage->input_count; i++) {
        /* Pixels with fractions stay floats. */
        bool is_float = stage->inputs[i].type <= TYPE_FLOAT64 || inputs[i].type <= TYPE_FLOAT64;
        Tensor input = tensor_as(work, inputs[i], is_float ? TYPE_FLOAT32 : stage->inputs[i].type);
        fed[i] = (rknn_input){.index = (uint32_t)i, .buf = input.data, .size = (uint32_t)tensor_bytes(input),
                              .type = ELEMENTS[input.type],
                              .fmt = input.rank == 4 ? RKNN_TENSOR_NHWC : network->inputs[i].attributes.fmt};
    }
    for (size_t i = 0; i < stage->output_count; i++) {
        const rknn_tensor_attr *attributes = &network->outputs[i].attributes;
        bool is_float = attributes->type == RKNN_TENSOR_FLOAT32;
        uint32_t size = attributes->n_elems * (is_float ? 4 : 1);
        returned[i] = (rknn_output){.want_float = is_float, .is_prealloc = 1, .index = (uint32_t)i,
                                    .buf = work_take(work, size, 1), .size = size};
    }
    CALL(rknn_inputs_set, (uint32_t)stage->input_count, fed);
    CALL(rknn_run, NULL);
    CALL(rknn_outputs_get, (uint32_t)stage->output_count, returned, NULL);
    rknn_output own[MOST_PORTS]; /* The buffers are ours, whatever the release does to its list. */
    memcpy(own, returned, stage->output_count * sizeof *own);
    CALL(rknn_outputs_release, (uint32_t)stage->output_count, returned);
    for (size_t i = 0; i < stage->output_count; i++) {
        const rknn_tensor_attr *attributes = &network->outputs[i].attributes;
        outputs[i] = unpack(work, &stage->outputs[i], attributes, values_in(work, own[i].buf, own[i].size, attributes));
    }
}

#endif

static void load(Workspace *work, Network *network, Network *first, const char *path) {
    const onnxport_file *given = stage_file(work, path);
    REQUIRE(work, !given || given->size <= UINT32_MAX);
#if RKNN_SHARES_WEIGHTS
    if (first) {
        check(work, "rknn_dup_context", rknn_dup_context(&first->context, &network->context));
        return;
    }
#else
    (void)first;
#endif
    /* With a size of 0, it takes a path. */
    int code = rknn_init(&network->context, (void *)(given ? given->data : path), given ? (uint32_t)given->size : 0, 0, NULL);
    if (code < 0)
        work_fail(work, "The NPU cannot load %s (code %d). Check the path, the chip, the NPU's driver and the runtime's version.",
                  path, code);
}

/* RKNN knows each core alone, and the first two or three together. */
static uint32_t core_mask_of(Workspace *work, const StageSetup *setup) {
    uint32_t mask = setup->settings.core_mask;
    if (mask >> RKNN_CORE_COUNT || mask == 5 || mask == 6)
        work_fail(work, "This NPU has %d core(s), and cannot run with the core mask %u. Use %s.", RKNN_CORE_COUNT,
                  (unsigned)mask, RKNN_CORE_COUNT == 3 ? "0 to 4, or 7" : RKNN_CORE_COUNT == 2 ? "0 to 3" : "0");
    return mask || setup->position < 0 ? mask : 1u << setup->position % RKNN_CORE_COUNT;
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    rknn_input_output_num counts;
    const StageSetup *setup = stage_setup(work, stage);
    uint32_t core_mask = core_mask_of(work, setup);
    load(work, network, setup->first, path);
    network->is_open = true;
#if RKNN_CORE_COUNT > 1 /* The call fails on an NPU with one core, and librknnmrt lacks it. */
    if (core_mask) CALL(rknn_set_core_mask, (rknn_core_mask)core_mask);
#else
    (void)core_mask;
#endif
    CALL(rknn_query, RKNN_QUERY_IN_OUT_NUM, &counts, sizeof counts);
    if (counts.n_input != stage->input_count || counts.n_output != stage->output_count)
        work_fail(work, "%s is not the model that this program was written for. Run `onnxport code` again.", path);
    for (uint32_t i = 0; i < counts.n_input; i++) {
        network->inputs[i].attributes.index = i;
        bind(work, network, &network->inputs[i], &stage->inputs[i]);
#if ZERO_COPY
        offer_rows(work, stage, i, &network->inputs[i]);
#endif
    }
    for (uint32_t i = 0; i < counts.n_output; i++) {
        network->outputs[i].attributes.index = i;
        bind(work, network, &network->outputs[i], NULL);
    }
}

static void close_network(void *state) {
    Network *network = state;
    for (size_t i = 0; i < 2 * MOST_PORTS; i++) {
        rknn_tensor_mem *memory = (i % 2 ? network->outputs : network->inputs)[i / 2].memory;
        if (memory) rknn_destroy_mem(network->context, memory);
    }
    if (network->is_open) rknn_destroy(network->context);
}

const Runtime rknn_network = {sizeof(Network), open_network, run_network, close_network};
