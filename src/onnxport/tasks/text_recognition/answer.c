/* UTF-8, with a zero after its `length` bytes. `score` is the mean probability of its characters, or 0 without any. */
struct model_result { const char *text; size_t length; float score; };

#include "answer.h"

#include <stdio.h>
#include <string.h>

#define LONGEST_NUMBER sizeof "#-2147483648"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0], room = 1, length = 0;
    const float *rows = results[0].data;
    double sum = 0;
    for (size_t i = 0; i < count; i++) room += strlen(model_class_name(label_of(rows[2 * i]))) + LONGEST_NUMBER;
    char *text = work_take_zeros(work, room, 1);
    for (size_t i = 0; i < count; i++) {
        int label = label_of(rows[2 * i]);
        const char *character = model_class_name(label);
        if (*character) length += (size_t)snprintf(text + length, room - length, "%s", character);
        else length += (size_t)snprintf(text + length, room - length, "#%d", label);
        sum += rows[2 * i + 1];
    }
    *result = (model_result){text, length, count ? (float)(sum / (double)count) : 0};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    print("  %s\n", result->text);
}
