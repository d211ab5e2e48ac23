/* What answer.c defines for this bundle's task. The type model_result is in the public header. */
#ifndef ANSWER_H
#define ANSWER_H

#include "model.h"

/* `run` hands in printf, so the library itself prints nothing. */
typedef int (*Print)(const char *format, ...) PRINTS_LIKE_PRINTF;

/* The result may point into `results`, and into memory from `work`. */
void read_answer(Workspace *work, const Tensor *results, model_result *result);
void print_answer(Workspace *work, const model_result *result, Print print);
#if BUNDLE_IS_APPLICATION
/* Only where that region is. */
void print_region(Workspace *work, const model_result *result, size_t region, Print print);
#endif

/* A model's number as a class. It is -1 where no int holds it. */
static inline int label_of(double value) { return value >= 0 && value <= INT32_MAX ? (int)value : -1; }

/* Starts a line with the name of the class, or else with its number. */
static inline void print_class(int label, Print print) {
    if (*model_class_name(label)) print("  %s", model_class_name(label));
    else print("  #%d", label);
}

#endif
