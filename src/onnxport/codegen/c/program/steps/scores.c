#include "steps/scores.h"

static bool is_worse(Ranked a, Ranked b) { return a.score < b.score || (a.score == b.score && a.index > b.index); }

/* In a heap with the worst item on top. */
static void sift_down(Ranked *items, size_t at, size_t count) {
    Ranked item = items[at];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && is_worse(items[child + 1], items[child])) child++;
        if (!is_worse(items[child], item)) break;
        items[at] = items[child];
    }
    items[at] = item;
}

void sort_best_first(Ranked *items, size_t count) {
    for (size_t at = count / 2; at-- > 0;) sift_down(items, at, count);
    while (count > 1) {
        Ranked worst = items[0];
        items[0] = items[--count];
        items[count] = worst;
        sift_down(items, 0, count);
    }
}

size_t best_index(const float *values, size_t count, size_t stride) {
    size_t best = 0;
    float highest = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        float value = values[i * stride];
        if (value <= highest) continue;
        if (isnan(value)) return i;
        best = i;
        highest = value;
    }
    return best;
}

void softmax_in_place(float *values, size_t count, size_t stride) {
    if (!count) return;
    float highest = values[best_index(values, count, stride) * stride];
    double total = 0;
    for (size_t i = 0; i < count; i++) total += values[i * stride] = expf(values[i * stride] - highest);
    for (size_t i = 0; i < count; i++) values[i * stride] /= (float)total;
}

float mean_bin(const float *values, size_t count, const double *places) {
    float highest = values[best_index(values, count, 1)], total = 0, weighted = 0;
    for (size_t i = 0; i < count; i++) {
        float weight = expf(values[i] - highest);
        total += weight;
        weighted += weight * (places ? (float)places[i] : (float)i);
    }
    return weighted / total;
}

bool all_finite(const float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!isfinite(values[i])) return false;
    return true;
}
