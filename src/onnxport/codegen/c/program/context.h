/* What the pool shares with a single context. */
#ifndef CONTEXT_H
#define CONTEXT_H

#include "model.h"

/* `position` is the place in a pool, or -1. `first` is the pool's first context, where that is open already. */
model_context *open_context(const onnxport_settings *settings, int position, const model_context *first,
                            onnxport_error *error);
/* Writes the message to `error`, unless that is NULL. Returns false. */
bool refuse_call(onnxport_error *error, const char *message);

#endif
