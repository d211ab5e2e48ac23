/* Runs a picture as a frame: from_memory PICTURE.ppm POOL_SIZE CORE_MASK FRAMES FILE...
   It prints each answer as `run` does. With a pool size of 0, it uses one context. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "answer.h"
#include "files.h"

static Workspace work;

static onnxport_file read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    size_t size = (size_t)ftell(file);
    void *data = work_take(&work, size, 1);
    rewind(file);
    size = fread(data, 1, size, file);
    fclose(file);
    return (onnxport_file){strrchr(path, '/') + 1, data, size};
}

int main(int count, char **arguments) {
    onnxport_file files[8];
    for (int i = 5; i < count; i++) files[i - 5] = read_file(arguments[i]);
    Tensor picture = read_picture(&work, arguments[1]);
    onnxport_frame frame = onnxport_frame_of(ONNXPORT_RGB, ONNXPORT_NOT_YUV, picture.data, (int)picture.shape[2],
                                             (int)picture.shape[1], 3 * picture.shape[2]);
    onnxport_settings settings = {NULL, files, (size_t)count - 5, 2, (uint32_t)atoi(arguments[3])};
    onnxport_error error;
    model_result result;
    size_t size = (size_t)atoi(arguments[2]), left = (size_t)atoi(arguments[4]);
    model_pool *pool = size ? model_pool_create(&settings, size, &error) : NULL;
    model_context *context = size ? NULL : model_create(&settings, &error);
    bool has_worked = pool || context;
    for (; has_worked && left; left--) {
        while (pool && model_pool_pending(pool) < (left < size ? left : size)) model_pool_submit(pool, &frame, &error);
        has_worked = pool ? model_pool_collect(pool, &result, &error) : model_process(context, &frame, &result, &error);
        if (has_worked) print_answer(&work, &result, printf);
    }
    if (!has_worked) fputs(error.message, stderr);
    model_pool_destroy(pool);
    model_destroy(context);
    work_free(&work);
    return !has_worked;
}
