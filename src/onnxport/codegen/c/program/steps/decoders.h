/* Each detector family's outputs as candidates, for the first picture of a batch.

   `candidates` becomes [N, 4] as x1, y1, x2, y2 in the pixels of the model's input, then x and y of any landmarks.
   `class_scores` becomes [N, classes]. `extras` has a factor for each of a table's last columns, which follow the box. */
#ifndef STEPS_DECODERS_H
#define STEPS_DECODERS_H

#include "tensor.h"

/* What four numbers are: x1, y1, x2, y2; the centre, the width and the height; or x1, y1, the width and the height. */
typedef enum { FORM_CORNERS, FORM_CENTER, FORM_TOP_LEFT } Form;

void step_decode_yolov8(Workspace *work, Tensor output, bool transposed, Numbers scale, Numbers extras,
                        Tensor *candidates, Tensor *class_scores);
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
/* Side by side, the outputs are a table. `columns` are the four of the box, that of the score and the class's.
   `transposed` holds the positions of the outputs that have a column for each box. */
void step_decode_final(Workspace *work, Tensors outputs, Numbers columns, Form form, Numbers scale, bool batched,
                       Numbers transposed, Numbers extras, Tensor *candidates, Tensor *class_scores);
/* Such a table with a score for each class, in the columns from scores[0] to before scores[1]. They are multiplied by
   the column in `objectness`, if there is one. */
void step_decode_table(Workspace *work, Tensors outputs, Numbers columns, Numbers objectness, Numbers scores, Form form,
                       Numbers scale, bool batched, Numbers transposed, Numbers extras, Tensor *candidates,
                       Tensor *class_scores);
/* The last class is "no object". Boxes are shares of the whole picture. */
void step_decode_detr(Workspace *work, Tensor logits, Tensor boxes, Size picture_size, Tensor *candidates,
                      Tensor *class_scores);

#endif
