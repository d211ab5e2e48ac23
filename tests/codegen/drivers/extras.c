/* Prints the typed result for one RGB frame as numbers, with a line for each object. */
#include <stdio.h>
#include <stdlib.h>

#include "include/model.h"

int main(int count, char **arguments) {
    int width = atoi(arguments[count - 2]), height = atoi(arguments[count - 1]);
    size_t stride = 3 * (size_t)width;
    void *pixels = calloc((size_t)height, stride);
    FILE *file = fopen(arguments[2], "rb");
    if (!file || fread(pixels, stride, (size_t)height, file) != (size_t)height) return 1;
    onnxport_settings settings = onnxport_settings_of(arguments[1]);
    onnxport_frame frame = onnxport_frame_of(ONNXPORT_RGB, ONNXPORT_NOT_YUV, pixels, width, height, stride);
    onnxport_error error;
    model_result result;
    model_context *context = model_create(&settings, &error);
    if (!context || !model_process(context, &frame, &result, &error)) return 1;
    for (const model_box *box = result.boxes; box < result.boxes + result.count; box++) {
        printf("%d %f", box->label, box->score);
#if defined(KEYPOINTS)
        for (const model_keypoint *point = box->keypoints; point < box->keypoints + result.keypoint_count; point++)
            printf(" %f %f %f", point->x, point->y, point->visibility);
#elif defined(MASKS)
        for (const model_span *span = box->spans; span < box->spans + box->span_count; span++)
            printf(" %d %d %d", span->y, span->x1, span->x2);
#else
        for (int i = 0; i < 4; i++) printf(" %f %f", box->corners[i][0], box->corners[i][1]);
#endif
        printf("\n");
    }
    model_destroy(context);
    return 0;
}
