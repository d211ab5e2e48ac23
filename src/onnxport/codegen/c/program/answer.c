/* An output after its processing steps. Quantised and float16 values have become float32. */
typedef struct { const char *name; onnxport_tensor tensor; } model_output;

/* The answer comes first, such as an embedding. */
struct model_result { size_t count; const model_output *outputs; };

#include "answer.h"

#include <string.h>

#define SHOWN 5

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    model_output *outputs = work_take(work, RESULT_COUNT, sizeof *outputs);
    for (size_t i = 0; i < RESULT_COUNT; i++) {
        Tensor values = results[i];
        if (values.scale || values.type == TYPE_FLOAT16) values = tensor_as(work, values, TYPE_FLOAT32);
        outputs[i] = (model_output){RESULT_NAMES[i], {values.data, (onnxport_type)values.type, values.rank, {0}}};
        memcpy(outputs[i].tensor.shape, values.shape, (size_t)values.rank * sizeof(size_t));
    }
    *result = (model_result){RESULT_COUNT, outputs};
}

/* The shape and the first values of each output. */
void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_output *output = result->outputs; output < result->outputs + result->count; output++) {
        const onnxport_tensor *own = &output->tensor;
        Tensor values = tensor_of((void *)own->data, (Type)own->type, own->rank, own->shape);
        print("  %s: [", output->name);
        for (int axis = 0; axis < values.rank; axis++) print("%s%zu", axis ? ", " : "", values.shape[axis]);
        print("] =");
        for (size_t i = 0; i < tensor_count(values) && i < SHOWN; i++) print(" %.4g", tensor_get(&values, i));
        print("%s\n", tensor_count(values) > SHOWN ? " ..." : "");
    }
}
