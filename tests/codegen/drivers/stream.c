/* Feeds raw float32 audio from standard input in uneven pieces, twice, and prints the first output's values. */
#include <math.h>
#include <stdio.h>

#include "model.h"

int main(int count, char **arguments) {
    static float audio[4096];
    size_t length = fread(audio, sizeof *audio, 4096, stdin);
    onnxport_settings settings = onnxport_settings_of(arguments[count - 1]);
    onnxport_error error;
    model_context *context = model_create(&settings, &error);
    if (!context) return 1;
    for (int round = 0; round < 2; round++, model_reset(context)) {
        for (size_t start = 0, size = 0; start < length; start += size, size = (size + 11) % 70) {
            float broken = NAN;
            if (size > length - start) size = length - start;
            onnxport_tensor piece = {audio + start, ONNXPORT_FLOAT32, 1, {size}};
            onnxport_tensor bad = {&broken, ONNXPORT_FLOAT32, 1, {1}};
            model_steps steps;
            model_result other;
            /* Neither an error nor a whole recording changes the stream. */
            if (model_feed(context, &bad, 1, &steps, &error)) return 2;
            if (!model_process_tensors(context, &piece, 1, &other, &error)) return 3;
            if (!model_feed(context, &piece, 1, &steps, &error)) return 4;
            for (size_t i = 0; i < steps.steps * 16; i++) printf("%.9g ", ((const float *)steps.outputs[0].data)[i]);
        }
    }
    model_destroy(context);
    return 0;
}
