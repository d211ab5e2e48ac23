/* The memory of one frame, and the way out of a step that fails. */
#ifndef WORKSPACE_H
#define WORKSPACE_H

#include <setjmp.h>
#include <stddef.h>

#include "symbols.h"

#ifdef __GNUC__
#define FAILS_LIKE_PRINTF __attribute__((noreturn, format(printf, 2, 3)))
#define PRINTS_LIKE_PRINTF __attribute__((format(printf, 1, 2)))
#else
#define FAILS_LIKE_PRINTF
#define PRINTS_LIKE_PRINTF
#endif

typedef struct {
    void *data;
    size_t size;
} Buffer;

/* Each request of a frame gets the buffer that the same request had in the frame before. So memory is allocated in
   the first frame, and later only where a frame needs more than any before it. Start with all fields zero. */
typedef struct {
    Buffer *buffers;
    size_t capacity;
    size_t used; /* Setting it back to an earlier value gives back all that was taken since. */
    jmp_buf on_error;
    char error[512];
} Workspace;

void *work_take(Workspace *work, size_t count, size_t size);
void *work_take_zeros(Workspace *work, size_t count, size_t size);
void work_free(Workspace *work);

/* Calls `task`. If that calls work_fail, it ends there, and this returns 0 with the cause in `work->error`. */
int work_try(Workspace *work, void (*task)(void *), void *argument);
void work_fail(Workspace *work, const char *format, ...) FAILS_LIKE_PRINTF;

#define REQUIRE(work, condition) \
    ((condition) ? (void)0 : work_fail(work, "A tensor does not fit %s, which needs %s.", __func__, #condition))

#endif
