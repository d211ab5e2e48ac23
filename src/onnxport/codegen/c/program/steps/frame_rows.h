/* The loops of the pass over a frame. frames.c plans them. */
#ifndef STEPS_FRAME_ROWS_H
#define STEPS_FRAME_ROWS_H

#include "steps/image.h"

#define ROW_BLOCK 32 /* Rows are worked on in whole blocks of this many pixels, so a vector loop has no remainder. */
#define YUV_ONE 8192 /* The unit of a YuvMatrix. */

typedef struct { uint16_t black, luma, red_v, green_u, green_v, blue_u; } YuvMatrix;

/* The bytes to take from a row. With `shuffles` above 0, each 16 of them come from that many loads of 16 bytes. */
typedef struct { size_t count, shuffles; const uint32_t *offsets, *starts; const uint8_t *masks; } Picks;
/* One of Y, U and V, or of red, green and blue. */
typedef struct { const uint8_t *plane; size_t stride; int y_shift; Picks picks; } Source;
/* The places of the input from `first` on, each with its tap. */
typedef struct { size_t first, count; const Tap *taps; } Span;

typedef struct {
    Source sources[3];
    bool is_yuv;
    YuvMatrix matrix;
    Span rows, columns;
    size_t padded; /* The number of columns, in whole blocks. */
    size_t picked; /* The same, or twice that where a column lies between two of the source. */
    const float *column_weights;
    bool columns_are_midway; /* All weights are 0.5, as where a picture is halved. */
    Size size;
    uint8_t pad_value;
    Order order;
    Tensor levels;
    bool keeps_levels, is_planar;
    InputRows target;
} RowPlan;

/* `count` is in whole blocks. Within a block, `offsets` never fall. No load goes past `row_bytes`. */
Picks picks_of(Workspace *work, const uint32_t *offsets, size_t count, size_t row_bytes);
void write_rows(Workspace *work, const RowPlan *plan);

#endif
