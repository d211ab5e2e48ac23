/* What several steps do with scores. */
#ifndef STEPS_SCORES_H
#define STEPS_SCORES_H

#include <math.h>

#include "tensor.h"

typedef struct {
    float score;
    size_t index;
} Ranked;

/* Best first, and of equal scores the lowest index. Unlike qsort, it allocates nothing. */
void sort_best_first(Ranked *items, size_t count);
/* The first of the highest values, or the first that is not a number. */
size_t best_index(const float *values, size_t count, size_t stride);
void softmax_in_place(float *values, size_t count, size_t stride);
/* The mean of the `places`, weighted by the softmax of their values. With NULL, they are 0, 1, 2 and so on. */
float mean_bin(const float *values, size_t count, const double *places);
bool all_finite(const float *values, size_t count);

static inline float sigmoid(float value) { return 1 / (1 + expf(-value)); }

#endif
