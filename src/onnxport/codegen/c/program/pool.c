/* Several contexts, each with a thread. They take frames in turn, so the results come back in order. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <stdlib.h>

#include "context.h"

#define MOST_CONTEXTS 64

typedef struct {
    model_pool *pool;
    model_context *context;
    pthread_t thread;
    bool has_thread;
    bool is_running; /* While it is set, the fields below belong to the thread. */
    onnxport_frame frame;
    model_result result;
    onnxport_error error;
    bool has_worked;
} Worker;

struct model_pool {
    pthread_mutex_t lock; /* For `is_running` and `is_closing`. */
    pthread_cond_t changed;
    bool is_closing;
    size_t size, oldest, pending;
    Worker workers[];
};

static void *serve(void *argument) {
    Worker *worker = argument;
    model_pool *pool = worker->pool;
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_closing) {
        if (!worker->is_running) {
            pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        worker->has_worked = model_process(worker->context, &worker->frame, &worker->result, &worker->error);
        pthread_mutex_lock(&pool->lock);
        worker->is_running = false;
        pthread_cond_broadcast(&pool->changed);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void announce(model_pool *pool, bool *flag) {
    pthread_mutex_lock(&pool->lock);
    *flag = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
}

/* The mask's bit for this place in the pool. After the last bit comes the first again. */
static uint32_t core_for(uint32_t mask, size_t position) {
    uint32_t left = mask;
    while (position--) {
        left &= left - 1;
        if (!left) left = mask;
    }
    return left & ~(left - 1);
}

static bool start_worker(model_pool *pool, size_t position, onnxport_settings settings, onnxport_error *error) {
    Worker *worker = &pool->workers[position];
    if (!settings.threads) settings.threads = 1; /* By default, each context would take every core. */
    settings.core_mask = core_for(settings.core_mask, position);
    worker->pool = pool;
    worker->context = open_context(&settings, (int)position, pool->workers[0].context, error);
    if (!worker->context) return false;
    worker->has_thread = !pthread_create(&worker->thread, NULL, serve, worker);
    return worker->has_thread || refuse_call(error, "A thread cannot be started. Try a smaller pool.");
}

static model_pool *new_pool(size_t size) {
    model_pool *pool = calloc(1, sizeof *pool + size * sizeof(Worker));
    if (pool && !pthread_mutex_init(&pool->lock, NULL)) {
        pool->size = size;
        if (!pthread_cond_init(&pool->changed, NULL)) return pool;
        pthread_mutex_destroy(&pool->lock);
    }
    free(pool);
    return NULL;
}

model_pool *model_pool_create(const onnxport_settings *settings, size_t size, onnxport_error *error) {
    bool is_valid = settings && size >= 1 && size <= MOST_CONTEXTS;
    model_pool *pool = is_valid ? new_pool(size) : NULL;
    if (!pool) {
        refuse_call(error, is_valid ? "There is not enough memory." : "A pool needs settings, and 1 to 64 contexts.");
        return NULL;
    }
    for (size_t position = 0; position < size; position++) {
        if (start_worker(pool, position, *settings, error)) continue;
        model_pool_destroy(pool);
        return NULL;
    }
    return pool;
}

bool model_pool_submit(model_pool *pool, const onnxport_frame *frame, onnxport_error *error) {
    if (!pool || !frame) return refuse_call(error, "The pool or the frame is NULL.");
    if (pool->pending == pool->size) return refuse_call(error, "The pool is full. Collect a result first.");
    Worker *worker = &pool->workers[(pool->oldest + pool->pending++) % pool->size];
    worker->frame = *frame;
    announce(pool, &worker->is_running);
    return true;
}

bool model_pool_collect(model_pool *pool, model_result *result, onnxport_error *error) {
    static const model_result empty;
    if (result) *result = empty;
    if (!pool || !result) return refuse_call(error, "The pool or the result is NULL.");
    if (!pool->pending) return refuse_call(error, "No frame is pending. Submit one first.");
    Worker *worker = &pool->workers[pool->oldest];
    pthread_mutex_lock(&pool->lock);
    while (worker->is_running) pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pool->oldest = (pool->oldest + 1) % pool->size;
    pool->pending--;
    *result = worker->result;
    return worker->has_worked || refuse_call(error, worker->error.message);
}

size_t model_pool_pending(const model_pool *pool) { return pool ? pool->pending : 0; }

void model_pool_destroy(model_pool *pool) {
    if (!pool) return;
    announce(pool, &pool->is_closing);
    for (size_t position = pool->size; position-- > 0;) { /* The others may use the weights of the first. */
        if (pool->workers[position].has_thread) pthread_join(pool->workers[position].thread, NULL);
        model_destroy(pool->workers[position].context);
    }
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
