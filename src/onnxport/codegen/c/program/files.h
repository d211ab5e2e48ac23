/* The few file formats that need no library. The processor must be little-endian. */
#ifndef FILES_H
#define FILES_H

#include "tensor.h"

bool file_exists(const char *path);
/* As printf would print it. */
const char *path_of(Workspace *work, const char *format, ...);

const char *read_text(Workspace *work, const char *path);
Tensor read_npy(Workspace *work, const char *path);
/* Quantised values are written as float32. */
void write_npy(Workspace *work, const char *path, Tensor tensor);
void write_text(Workspace *work, const char *path, Tensor text);
/* A binary PPM or PGM file, as uint8 [1, height, width, 3]. */
Tensor read_picture(Workspace *work, const char *path);
/* Raw float32 values. */
Tensor read_cloud(Workspace *work, const char *path, size_t columns);
/* A 16-bit WAV file at this rate, as mono floats. */
Tensor read_audio(Workspace *work, const char *path, size_t rate);

#endif
