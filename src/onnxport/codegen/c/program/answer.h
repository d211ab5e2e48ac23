/* Printing the results. answer.c has the code for this bundle's task. */
#ifndef ANSWER_H
#define ANSWER_H

#include <stdio.h>

#include "model.h"

void print_answer(Workspace *work, const Tensor *results);

/* Starts a line with the name of the class, or else with its number. */
static inline void print_class(double label) {
    size_t at = 0;
    while (CLASS_NAMES[at] && at != label) at++;
    if (CLASS_NAMES[at]) printf("  %s", CLASS_NAMES[at]);
    else printf("  #%.0f", label);
}

#endif
