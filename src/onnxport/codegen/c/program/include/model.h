/* The model as a library, for C99 and C++:

       onnxport_settings settings = onnxport_settings_of("bundle");
       onnxport_frame frame = onnxport_frame_of(ONNXPORT_NV12, ONNXPORT_BT709_LIMITED, data, 1920, 1080, stride);
       onnxport_error error;
       model_result result;
       model_context *context = model_create(&settings, &error);
       if (!context || !model_process(context, &frame, &result, &error)) puts(error.message);
       model_destroy(context);

   A call that fails returns false or NULL, and writes its cause to `error` unless that is NULL. A context or a pool
   takes calls from one thread at a time. */
#ifndef model_HEADER
#define model_HEADER

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All models share these types, so one frame can go to several. */
#ifndef ONNXPORT_TYPES_1
#define ONNXPORT_TYPES_1

typedef struct { char message[512]; } onnxport_error;

/* A file of the bundle, under the name that it has there. It must stay in memory until the model is destroyed. */
typedef struct { const char *name; const void *data; size_t size; } onnxport_file;

typedef struct {
    const char *folder;         /* The bundle or its pack. Leave it NULL to load `files`. */
    const onnxport_file *files;
    size_t file_count;
    int threads;                /* Of a runtime on the CPU. 0 is its default, and in a pool it is 1. */
    uint32_t core_mask;         /* Of a Rockchip NPU: bit n is core n. 0 lets the driver choose. */
} onnxport_settings;

typedef enum {
    ONNXPORT_NV12 = 1, ONNXPORT_NV21, ONNXPORT_I420, ONNXPORT_YUYV, ONNXPORT_RGB, ONNXPORT_BGR, ONNXPORT_RGBA,
    ONNXPORT_GREY
} onnxport_format;

/* A YUV frame must name its matrix and its range. The other formats ignore it. */
typedef enum {
    ONNXPORT_NOT_YUV, ONNXPORT_BT601_LIMITED, ONNXPORT_BT601_FULL, ONNXPORT_BT709_LIMITED, ONNXPORT_BT709_FULL
} onnxport_color;

typedef struct {
    onnxport_format format;
    onnxport_color color;
    int width, height;
    const void *planes[3];           /* Y and UV for NV12 and NV21; Y, U and V for I420; otherwise only the first. */
    size_t strides[3];               /* The bytes from one row of each plane to the next. */
    int source_width, source_height; /* 0, or the size of the picture that you have already fitted into this frame. */
} onnxport_frame;

/* How a picture is resized and padded. After a crop, `left` or `top` is negative. */
typedef struct { int input_width, input_height, left, top, width, height, pad_value; } onnxport_placement;

typedef enum {
    ONNXPORT_FLOAT32, ONNXPORT_FLOAT16, ONNXPORT_FLOAT64, ONNXPORT_INT8, ONNXPORT_UINT8, ONNXPORT_INT16,
    ONNXPORT_UINT16, ONNXPORT_INT32, ONNXPORT_INT64, ONNXPORT_BOOL
} onnxport_type;

/* Dense, with the last axis changing fastest. */
typedef struct { const void *data; onnxport_type type; int rank; size_t shape[8]; } onnxport_tensor;

static inline onnxport_settings onnxport_settings_of(const char *folder) {
    onnxport_settings settings = {folder, NULL, 0, 0, 0};
    return settings;
}

/* For planes that follow one another in one buffer. `stride` is that of the first. */
static inline onnxport_frame onnxport_frame_of(onnxport_format format, onnxport_color color, const void *data,
                                               int width, int height, size_t stride) {
    onnxport_frame frame = {format, color, width, height, {data, NULL, NULL}, {stride, 0, 0}, 0, 0};
    if (!data || height <= 0 || stride > SIZE_MAX / 4 / (size_t)height || format > ONNXPORT_I420) return frame;
    frame.planes[1] = (const uint8_t *)data + stride * (size_t)height;
    frame.strides[1] = format == ONNXPORT_I420 ? stride / 2 : stride;
    if (format == ONNXPORT_I420) {
        frame.planes[2] = (const uint8_t *)frame.planes[1] + stride / 2 * (size_t)(height / 2);
        frame.strides[2] = stride / 2;
    }
    return frame;
}

#endif

typedef struct model_result model_result;
typedef struct model_context model_context;
typedef struct model_pool model_pool;

/* The task's result goes here. */

model_context *model_create(const onnxport_settings *settings, onnxport_error *error);
/* For a model that takes one picture. What `result` points to stays valid until the context's next call. */
bool model_process(model_context *context, const onnxport_frame *frame, model_result *result, onnxport_error *error);
/* For any model. A picture is uint8 [1, height, width, 3] in RGB, a cloud [points, columns], and audio [samples]. */
bool model_process_tensors(model_context *context, const onnxport_tensor *inputs, size_t count, model_result *result,
                           onnxport_error *error);
void model_destroy(model_context *context);

/* The name of a class, or "" if the bundle has none for it. */
const char *model_class_name(int label);
/* Where a picture of this size goes in the model's input, for hardware that resizes it for you. */
bool model_place(int width, int height, onnxport_placement *placement, onnxport_error *error);

/* `size` contexts, each with a thread. They take the cores of `core_mask` in turn, or all cores if it is 0. */
model_pool *model_pool_create(const onnxport_settings *settings, size_t size, onnxport_error *error);
/* Starts a frame, unless `size` are pending. Its pixels must not change until it is collected. */
bool model_pool_submit(model_pool *pool, const onnxport_frame *frame, onnxport_error *error);
/* Waits for the oldest pending frame, and gives its result or its error. The result is valid until the next submit. */
bool model_pool_collect(model_pool *pool, model_result *result, onnxport_error *error);
/* The frames that were submitted and not yet collected. */
size_t model_pool_pending(const model_pool *pool);
/* Waits for the frames that are running. */
void model_pool_destroy(model_pool *pool);

#ifdef __cplusplus
}
#endif

#endif
