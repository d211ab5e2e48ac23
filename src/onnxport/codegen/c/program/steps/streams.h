/* Audio for a model with state: its chunks, and the times of speech. */
#ifndef STEPS_STREAMS_H
#define STEPS_STREAMS_H

#include "tensor.h"

void step_next_chunks(Workspace *work, Tensor waiting, Tensor audio, size_t hop, Numbers shape, Tensor *chunks,
                      Tensor *rest);
Tensor step_all_chunks(Workspace *work, Tensor audio, size_t hop, Numbers shape);
Tensor step_find_speech(Workspace *work, Tensor probabilities, double chunk_seconds, double threshold,
                        double end_threshold, double min_speech, double min_silence, double padding);

#endif
