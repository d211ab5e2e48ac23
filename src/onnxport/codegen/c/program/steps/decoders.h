/* Each detector family's outputs as candidates, for the first picture of a batch.

   `candidates` becomes [N, 4] as x1, y1, x2, y2 in the pixels of the model's input, then x and y of any landmarks.
   `class_scores` becomes [N, classes]. */
#ifndef STEPS_DECODERS_H
#define STEPS_DECODERS_H

#include "tensor.h"

void step_decode_yolov8(Workspace *work, Tensor output, bool transposed, Numbers scale, Tensor *candidates,
                        Tensor *class_scores);
void step_decode_yolov5(Workspace *work, Tensor output, Numbers scale, Tensor *candidates, Tensor *class_scores);
void step_decode_yolox(Workspace *work, Tensor output, Size size, Numbers strides, Tensor *candidates,
                       Tensor *class_scores);
/* The scores of each level, and then the bins of each. */
void step_decode_nanodet(Workspace *work, Tensors outputs, Size size, Numbers strides, Tensor *candidates,
                         Tensor *class_scores);
void step_decode_fastestdet(Workspace *work, Tensor output, Size size, Tensor *candidates, Tensor *class_scores);
/* The class scores of each level, and then the objectness, the boxes and the landmarks of each. */
void step_decode_yunet(Workspace *work, Tensors outputs, Size size, Numbers strides, Tensor *candidates,
                       Tensor *class_scores);
/* The first class is the background, and the corners are shares of the input. */
void step_decode_ssd(Workspace *work, Tensor scores, Tensor boxes, Size size, Tensor *candidates, Tensor *class_scores);
/* Side by side, the outputs are a table. `columns` are those of x1, y1, x2, y2, the score and the class. */
void step_decode_final(Workspace *work, Tensors outputs, Numbers columns, Numbers scale, bool batched,
                       Tensor *candidates, Tensor *class_scores);
/* The last class is "no object". Boxes are shares of the whole picture. */
void step_decode_detr(Workspace *work, Tensor logits, Tensor boxes, Size picture_size, Tensor *candidates,
                      Tensor *class_scores);

#endif
