/* x and y of each corner in the pixels of the picture that was given, clockwise from the top left. */
typedef struct { float corners[4][2], score; } model_region;

/* In reading order. */
struct model_result { size_t count; const model_region *regions; };

#include "answer.h"

#include <string.h>

void read_answer(Workspace *work, const Tensor *results, model_result *result) {
    size_t count = results[0].shape[0];
    const float *row = results[0].data;
    model_region *regions = work_take(work, count, sizeof *regions);
    for (size_t i = 0; i < count; i++, row += results[0].shape[1]) {
        memcpy(regions[i].corners, row, sizeof regions[i].corners);
        regions[i].score = row[8];
    }
    *result = (model_result){count, regions};
}

void print_answer(Workspace *work, const model_result *result, Print print) {
    (void)work;
    for (const model_region *region = result->regions; region < result->regions + result->count; region++) {
        print("  text %.2f:", region->score);
        for (int i = 0; i < 4; i++) print(" (%.0f, %.0f)", region->corners[i][0], region->corners[i][1]);
        print("\n");
    }
}
