/* The part of RKNN's C API that the generated program uses, for the stand-in. It fits no real library. */
#include <stdint.h>

typedef uint64_t rknn_context;
typedef enum {
    RKNN_QUERY_IN_OUT_NUM, RKNN_QUERY_INPUT_ATTR, RKNN_QUERY_OUTPUT_ATTR, RKNN_QUERY_NATIVE_INPUT_ATTR,
    RKNN_QUERY_NATIVE_OUTPUT_ATTR
} rknn_query_cmd;
typedef enum {
    RKNN_TENSOR_INT8, RKNN_TENSOR_UINT8, RKNN_TENSOR_INT16, RKNN_TENSOR_FLOAT16, RKNN_TENSOR_FLOAT32, RKNN_TENSOR_UINT16,
    RKNN_TENSOR_INT32, RKNN_TENSOR_INT64, RKNN_TENSOR_BOOL, RKNN_TENSOR_TYPE_MAX
} rknn_tensor_type;
typedef enum { RKNN_NPU_CORE_AUTO, RKNN_NPU_CORE_ALL = 0xffff } rknn_core_mask;
enum { RKNN_TENSOR_QNT_NONE, RKNN_TENSOR_QNT_AFFINE_ASYMMETRIC, RKNN_TENSOR_QNT_DFP };
enum { RKNN_TENSOR_UNDEFINED, RKNN_TENSOR_NCHW, RKNN_TENSOR_NHWC, RKNN_TENSOR_NC1HWC2 };

typedef struct { uint32_t n_input, n_output; } rknn_input_output_num;
typedef struct {
    uint32_t index, fmt, qnt_type, n_elems, w_stride, size_with_stride, pass_through, n_dims, dims[5];
    rknn_tensor_type type;
    int32_t zp, fl;
    float scale;
} rknn_tensor_attr;
typedef struct { void *virt_addr; uint32_t size; } rknn_tensor_mem;
typedef struct { void *buf; uint32_t index, size, fmt, pass_through; rknn_tensor_type type; } rknn_input;
typedef struct { void *buf; uint32_t index, size, want_float, is_prealloc; } rknn_output;

int rknn_init(rknn_context *, void *path, uint32_t size, uint32_t flags, void *);
int rknn_dup_context(rknn_context *first, rknn_context *copy);
int rknn_set_core_mask(rknn_context, rknn_core_mask);
int rknn_destroy(rknn_context);
int rknn_query(rknn_context, rknn_query_cmd, void *answer, uint32_t size);
int rknn_run(rknn_context, void *);
rknn_tensor_mem *rknn_create_mem(rknn_context, uint32_t size);
int rknn_destroy_mem(rknn_context, rknn_tensor_mem *);
int rknn_set_io_mem(rknn_context, rknn_tensor_mem *, rknn_tensor_attr *);
int rknn_inputs_set(rknn_context, uint32_t count, rknn_input *);
int rknn_outputs_get(rknn_context, uint32_t count, rknn_output *, void *);
int rknn_outputs_release(rknn_context, uint32_t count, rknn_output *);
