/* In seconds from the start of the recording. */
typedef struct { double start, end; } model_segment;

struct model_result { size_t count; const model_segment *segments; };

#include "answer.h"

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0];
    const double *times = results[0].data;
    model_segment *segments = work_take(work, count, sizeof *segments);
    for (size_t i = 0; i < count; i++) segments[i] = (model_segment){times[2 * i], times[2 * i + 1]};
    *result = (model_result){count, segments};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_segment *segment = result->segments; segment < result->segments + result->count; segment++)
        print("  speech from %.3f to %.3f s\n", segment->start, segment->end);
    if (!result->count) print("  no speech\n");
}
