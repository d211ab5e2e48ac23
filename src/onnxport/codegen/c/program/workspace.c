#include "workspace.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void *work_take(Workspace *work, size_t count, size_t size) {
    if (size && count > SIZE_MAX / 2 / size) work_fail(work, "A tensor is too large for this processor.");
    if (work->used == work->capacity) {
        size_t capacity = work->capacity + 64;
        Buffer *buffers = realloc(work->buffers, capacity * sizeof *buffers);
        if (!buffers) work_fail(work, "There is not enough memory.");
        memset(buffers + work->capacity, 0, 64 * sizeof *buffers);
        work->buffers = buffers;
        work->capacity = capacity;
    }
    Buffer *buffer = &work->buffers[work->used++];
    size_t bytes = count && size ? count * size : 1;
    if (bytes > buffer->size) {
        if (buffer->data) bytes += bytes / 2; /* Its size varies, so leave room. */
        free(buffer->data);
        buffer->data = malloc(bytes);
        buffer->size = buffer->data ? bytes : 0;
        if (!buffer->data) work_fail(work, "There is not enough memory for a tensor of %zu bytes.", bytes);
    }
    return buffer->data;
}

void *work_take_zeros(Workspace *work, size_t count, size_t size) {
    void *data = work_take(work, count, size);
    return memset(data, 0, count * size);
}

void work_free(Workspace *work) {
    for (size_t i = 0; i < work->capacity; i++) free(work->buffers[i].data);
    free(work->buffers);
    work->buffers = NULL;
    work->capacity = work->used = 0;
}

int work_try(Workspace *work, void (*task)(void *), void *argument) {
    if (setjmp(work->on_error)) return 0;
    task(argument);
    return 1;
}

void work_fail(Workspace *work, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(work->error, sizeof work->error, format, arguments);
    va_end(arguments);
    longjmp(work->on_error, 1);
}
