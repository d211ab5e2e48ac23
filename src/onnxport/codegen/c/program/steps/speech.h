/* Steps on recordings, which are one row of floats where full scale is 1. */
#ifndef STEPS_SPEECH_H
#define STEPS_SPEECH_H

#include "tensor.h"

#define LONGEST_SECONDS 29 /* Of one piece. Attention needs memory for the square of what it is given. */

/* The middle of the quietest 0.4 s between the two places. */
size_t quietest_place(Workspace *work, const float *audio, size_t rate, size_t start, size_t end);
/* With a space between them, unless one is empty. */
Tensor join_texts(Workspace *work, Tensor first, Tensor second);

Tensor step_standardize(Workspace *work, Tensor audio, double epsilon);
/* For the first recording of a batch. Repeats merge before the blank, whose text is empty, drops out. */
Tensor step_decode_ctc(Workspace *work, Tensor logits, Texts tokens);
/* A long recording is cut at its pauses. Steady noise is left out, since recognisers invent words for it. */
Tensor step_transcribe_in_pieces(Workspace *work, Tensor audio, Infer infer, size_t rate);

#endif
