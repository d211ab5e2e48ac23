/* From a picture of one line of text to its characters. A frame or a character is a row of a class and its score. */
#ifndef STEPS_TEXT_LINES_H
#define STEPS_TEXT_LINES_H

#include "steps/image.h"

Tensor step_fit_line(Workspace *work, Tensor pixels, size_t height, size_t min_width, size_t max_width, int pad_value);
Tensor step_frame_probabilities(Workspace *work, Tensor output, bool time_major, bool logits);
Tensor step_best_classes(Workspace *work, Tensor probabilities);
/* The frames of a whole line. `infer` gives those of a window that is at most `width` wide. */
Tensor step_read_in_windows(Workspace *work, Tensor pixels, Infer infer, size_t height, size_t width, size_t overlap);
Tensor step_collapse_frames(Workspace *work, Tensor frames, size_t blank);
Tensor step_drop_unsure_line(Workspace *work, Tensor characters, double line_threshold);

#endif
