#include "steps/streams.h"

#include <math.h>
#include <string.h>

static size_t width_of(Numbers shape) {
    size_t width = 1;
    for (size_t axis = 0; axis < shape.count; axis++) width *= (size_t)shape.at[axis];
    return width;
}

/* `before` zeros, the audio, and `after` zeros. */
static float *padded(Workspace *work, Tensor audio, size_t before, size_t after) {
    if (audio.rank != 1 || audio.type > TYPE_FLOAT64)
        work_fail(work, "Audio must be floats with one axis, where full scale is 1.");
    float *samples = work_take_zeros(work, before + audio.shape[0] + after, sizeof *samples);
    memcpy(samples + before, tensor_as(work, audio, TYPE_FLOAT32).data, audio.shape[0] * sizeof *samples);
    for (size_t i = 0; i < audio.shape[0]; i++) /* It would stay in the state for ever. */
        if (!isfinite(samples[before + i])) work_fail(work, "The audio holds samples that are not finite.");
    return samples;
}

static Tensor cut(Workspace *work, const float *samples, size_t length, size_t hop, Numbers shape) {
    size_t width = width_of(shape), sizes[MAX_RANK];
    REQUIRE(work, hop > 0 && hop <= width && shape.count < MAX_RANK);
    sizes[0] = length < width ? 0 : (length - width) / hop + 1;
    for (size_t axis = 0; axis < shape.count; axis++) sizes[1 + axis] = (size_t)shape.at[axis];
    Tensor chunks = tensor_new(work, TYPE_FLOAT32, (int)shape.count + 1, sizes);
    for (size_t i = 0; i < sizes[0]; i++)
        memcpy((float *)chunks.data + i * width, samples + i * hop, width * sizeof *samples);
    return chunks;
}

void step_next_chunks(Workspace *work, Tensor waiting, Tensor audio, size_t hop, Numbers shape, Tensor *chunks,
                      Tensor *rest) {
    float *samples = padded(work, audio, waiting.shape[0], 0);
    size_t length = waiting.shape[0] + audio.shape[0];
    memcpy(samples, waiting.data, tensor_bytes(waiting));
    *chunks = cut(work, samples, length, hop, shape);
    size_t used = chunks->shape[0] * hop;
    *rest = tensor_of(samples + used, TYPE_FLOAT32, SHAPE(length - used));
}

Tensor step_all_chunks(Workspace *work, Tensor audio, size_t hop, Numbers shape) {
    REQUIRE(work, hop > 0 && hop <= width_of(shape));
    size_t length = tensor_count(audio), context = width_of(shape) - hop, filling = (hop - length % hop) % hop;
    return cut(work, padded(work, audio, context, filling), context + length + filling, hop, shape);
}

Tensor step_find_speech(Workspace *work, Tensor probabilities, double chunk_seconds, double threshold,
                        double end_threshold, double min_speech, double min_silence, double padding) {
    size_t count = tensor_count(probabilities), found = 0, start = 0, end = 0;
    double *times = work_take(work, count / 2 + 1, 2 * sizeof *times);
    bool speaks = false, pauses = false;
    for (size_t at = 0; at <= count; at++) {
        double probability = at < count ? tensor_get(&probabilities, at) : 0;
        bool has_ended = false;
        if (at == count) {
            has_ended = speaks;
            end = count;
        } else if (probability >= threshold) {
            if (!speaks) start = at;
            speaks = true;
            pauses = false;
        } else if (probability < end_threshold && speaks) {
            if (!pauses) end = at;
            pauses = true;
            has_ended = (double)(at - end) * chunk_seconds >= min_silence;
        }
        if (!has_ended) continue;
        speaks = pauses = false;
        if ((double)(end - start) * chunk_seconds <= min_speech) continue;
        times[2 * found] = fmax((double)start * chunk_seconds - padding, 0);
        times[2 * found++ + 1] = fmin((double)end * chunk_seconds + padding, (double)count * chunk_seconds);
    }
    return tensor_of(times, TYPE_FLOAT64, SHAPE(found, 2));
}
