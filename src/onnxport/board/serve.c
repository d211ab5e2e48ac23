/* The main of a bundle's C program on a board. It answers the requests of serving.py, which describes them. */
#define _POSIX_C_SOURCE 200809L

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

enum { RUN_NETWORK, TRACE, TIME, END = -1, ANSWER = -2, REPLIES = 3 };
typedef struct { char type[4]; uint32_t size, rank, shape[MAX_RANK]; } Header;
/* In milliseconds, but for the calls. */
typedef struct { double preparation, network, total, calls[STAGE_COUNT]; } Times;

/* In the order of Type. */
static const char TYPES[][4] = {"f4", "f2", "f8", "i1", "u1", "i2", "u2", "i4", "i8", "b1"};
static Model model;
static Workspace own;
static Times times;
static double started;
static int32_t number; /* Of the request. */
static bool is_tracing;

static double milliseconds(void) {
    struct timespec now;
    if (clock_gettime(CLOCK_MONOTONIC, &now)) work_fail(&own, "The clock cannot be read.");
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static void transfer(int descriptor, void *data, size_t size) {
    for (char *at = data, *end = at + size; at < end;) {
        ssize_t count = descriptor ? write(descriptor, at, (size_t)(end - at)) : read(0, at, (size_t)(end - at));
        if (count <= 0) _exit(1);
        at += count;
    }
}

static Tensor read_tensor(void) {
    Header header;
    size_t type = 0, shape[MAX_RANK];
    transfer(0, &header, sizeof header);
    while (type < COUNT(TYPES) && strcmp(TYPES[type], header.type)) type++;
    REQUIRE(&own, type < COUNT(TYPES));
    for (size_t axis = 0; axis < MAX_RANK; axis++) shape[axis] = header.shape[axis];
    Tensor tensor = tensor_new(&own, (Type)type, (int)header.rank, shape);
    transfer(0, tensor.data, tensor_bytes(tensor));
    return tensor;
}

static void write_tensor(Tensor tensor) {
    size_t mark = own.used;
    if (tensor.scale) tensor = tensor_as(&own, tensor, TYPE_FLOAT32);
    Header header = {"", (uint32_t)tensor_bytes(tensor), (uint32_t)tensor.rank, {0}};
    memcpy(header.type, TYPES[tensor.type], sizeof header.type);
    for (int axis = 0; axis < tensor.rank; axis++) header.shape[axis] = (uint32_t)tensor.shape[axis];
    transfer(REPLIES, &header, sizeof header);
    transfer(REPLIES, tensor.data, header.size);
    own.used = mark;
}

static void write_record(int32_t what, const Tensor *tensors, size_t count) {
    write_tensor(tensor_of((int32_t[]){number, what, (int32_t)count}, TYPE_INT32, SHAPE(3)));
    for (size_t i = 0; i < count; i++) write_tensor(tensors[i]);
}

/* A frame may have gone straight into the runtime's buffer, whose rows have padding. */
static Tensor without_padding(Tensor input, InputRows rows) {
    if (input.data != rows.data) return input;
    Tensor dense = tensor_new(&own, input.type, input.rank, input.shape);
    size_t size = tensor_bytes(dense) / rows.count;
    for (size_t row = 0; row < rows.count; row++)
        memcpy((char *)dense.data + row * size, (char *)rows.data + row * rows.stride, size);
    return dense;
}

static void run_watched(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    size_t index = (size_t)(stage - STAGES), mark = own.used;
    Tensor fed[MOST_PORTS];
    if (is_tracing) {
        for (size_t i = 0; i < stage->input_count; i++) fed[i] = without_padding(inputs[i], model.input_rows[index][i]);
        write_record((int32_t)index, fed, stage->input_count);
        own.used = mark;
    }
    double start = milliseconds();
    if (times.preparation < 0) times.preparation = start - started;
    RUNTIMES[index]->run(work, state, stage, inputs, outputs);
    times.network += milliseconds() - start;
    times.calls[index]++;
    if (is_tracing) write_record((int32_t)index, outputs, stage->output_count);
}

static void require(bool has_worked) {
    if (!has_worked) work_fail(&own, "%s", model.work.error);
}

/* A picture takes the way of a camera's frame, as in the user's own program. */
static void run_whole(const Tensor *inputs, Tensor *results) {
    times = (Times){.preparation = -1};
    started = milliseconds();
    if (BUNDLE_TAKES_FRAMES) {
        const size_t *shape = inputs[0].shape;
        onnxport_frame frame =
            onnxport_frame_of(ONNXPORT_RGB, ONNXPORT_NOT_YUV, inputs[0].data, (int)shape[2], (int)shape[1], 3 * shape[2]);
        require(model_run_frame(&model, &frame, results));
    } else {
        require(model_run(&model, inputs, results));
    }
    times.total = milliseconds() - started;
}

typedef struct { size_t index; Tensors inputs; } NetworkRun;

static void run_one_network(void *argument) {
    const NetworkRun *run = argument;
    Tensor outputs[MOST_PORTS], *places[MOST_PORTS];
    for (size_t i = 0; i < MOST_PORTS; i++) places[i] = &outputs[i];
    model.work.used = 0;
    run_stage(&model, run->index, run->inputs, places);
    write_record(ANSWER, outputs, STAGES[run->index].output_count);
}

static void answer_request(void) {
    const int32_t *request = read_tensor().data, kind = request[1], argument = request[2];
    Tensors inputs = {(size_t)request[3], NULL};
    Tensor *given = work_take(&own, inputs.count, sizeof *given), results[RESULT_COUNT];
    char newline;
    number = request[0];
    for (size_t i = 0; i < inputs.count; i++) given[i] = read_tensor();
    inputs.at = given;
    transfer(0, &newline, 1);
    is_tracing = kind == TRACE;
    if (kind == RUN_NETWORK) {
        require(work_try(&model.work, run_one_network, &(NetworkRun){(size_t)argument, inputs}));
    } else if (kind == TRACE) {
        run_whole(given, results);
        write_record(ANSWER, results, RESULT_COUNT);
    } else {
        Times *all = work_take(&own, (size_t)argument, sizeof *all);
        for (int32_t run = 0; run < argument; all[run++] = times) run_whole(given, results);
        Tensor table = tensor_of(all, TYPE_FLOAT64, SHAPE((size_t)argument, 3 + STAGE_COUNT));
        write_record(ANSWER, &table, 1);
    }
}

static void serve(void *folder) {
    static Runtime watched[STAGE_COUNT];
    const Runtime *runtimes[STAGE_COUNT];
    for (size_t i = 0; i < STAGE_COUNT; i++) {
        watched[i] = *RUNTIMES[i];
        watched[i].run = run_watched;
        runtimes[i] = &watched[i];
    }
    write_record(END, NULL, 0); /* It has started. */
    require(model_open(&model, folder, runtimes));
    for (;; own.used = 0) {
        write_record(END, NULL, 0);
        answer_request();
    }
}

int main(int count, char **arguments) {
    work_try(&own, serve, arguments[count - 1]);
    transfer(2, own.error, strlen(own.error));
    transfer(2, (char[]){'\n'}, 1);
    model_close(&model);
    return 1;
}
