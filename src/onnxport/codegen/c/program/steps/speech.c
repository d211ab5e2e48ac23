#include "steps/speech.h"

#include <string.h>

#include "steps/scores.h"

#define PI 3.14159265358979323846
#define EARLIEST_CUT 14 /* Seconds. */
#define LATEST_CUT 24
#define FRAMES_A_SECOND 100
#define PAUSE_FRAMES 41
#define SILENCE 1e-4f /* Recognisers invent words for a piece that holds no more. */

static double variance_of(const float *values, size_t count, double *mean) {
    double sum = 0, squares = 0;
    for (size_t i = 0; i < count; i++) sum += values[i];
    *mean = sum / (double)count;
    for (size_t i = 0; i < count; i++) squares += (values[i] - *mean) * (values[i] - *mean);
    return squares / (double)count;
}

size_t quietest_place(Workspace *work, const float *audio, size_t rate, size_t start, size_t end) {
    REQUIRE(work, rate >= FRAMES_A_SECOND);
    size_t hop = rate / FRAMES_A_SECOND, count = (end - start) / hop, quietest = 0;
    double *loudness = work_take(work, count, sizeof *loudness), mean, lowest = INFINITY;
    for (size_t i = 0; i < count; i++) loudness[i] = sqrt(variance_of(audio + start + i * hop, hop, &mean));
    for (size_t i = 0; i + PAUSE_FRAMES <= count; i++) {
        double sum = 0;
        for (size_t k = 0; k < PAUSE_FRAMES; k++) sum += loudness[i + k] * (1 - cos(2 * PI * k / (PAUSE_FRAMES - 1)));
        if (sum < lowest) {
            lowest = sum;
            quietest = i;
        }
    }
    return start + (quietest + PAUSE_FRAMES / 2) * hop;
}

Tensor join_texts(Workspace *work, Tensor first, Tensor second) {
    size_t before = tensor_count(first), after = tensor_count(second), space = before && after;
    char *text = work_take(work, before + space + after, 1);
    memcpy(text, first.data, before);
    memset(text + before, ' ', space);
    memcpy(text + before + space, second.data, after);
    return tensor_of(text, TYPE_UINT8, SHAPE(before + space + after));
}

Tensor step_standardize(Workspace *work, Tensor audio, double epsilon) {
    size_t count = tensor_count(audio);
    REQUIRE(work, count > 0);
    const float *from = tensor_as(work, audio, TYPE_FLOAT32).data;
    double mean, spread = sqrt(variance_of(from, count, &mean) + epsilon);
    Tensor result = tensor_new(work, TYPE_FLOAT32, audio.rank, audio.shape);
    for (size_t i = 0; i < count; i++) ((float *)result.data)[i] = (float)((from[i] - mean) / spread);
    return result;
}

Tensor step_decode_ctc(Workspace *work, Tensor logits, Texts tokens) {
    REQUIRE(work, logits.rank == 3 && logits.shape[0] > 0 && logits.shape[2] > 0 && logits.shape[2] <= tokens.count);
    const float *scores = tensor_as(work, logits, TYPE_FLOAT32).data;
    size_t longest = 0, length = 0, previous = SIZE_MAX;
    for (size_t i = 0; i < tokens.count; i++)
        if (strlen(tokens.at[i]) > longest) longest = strlen(tokens.at[i]);
    char *text = work_take(work, logits.shape[1], longest);
    for (size_t frame = 0; frame < logits.shape[1]; frame++) {
        size_t best = best_index(scores + frame * logits.shape[2], logits.shape[2], 1);
        for (const char *letter = tokens.at[best]; *letter && best != previous; letter++) {
            if (!strchr(" \t\n\r", *letter)) text[length++] = *letter;
            else if (length && text[length - 1] != ' ') text[length++] = ' ';
        }
        previous = best;
    }
    return tensor_of(text, TYPE_UINT8, SHAPE(length - (length && text[length - 1] == ' ')));
}

static bool is_silent(const float *audio, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(audio[i]) < SILENCE)) return false;
    return true;
}

Tensor step_transcribe_in_pieces(Workspace *work, Tensor audio, Infer infer, size_t rate) {
    REQUIRE(work, audio.rank == 1);
    float *samples = tensor_as(work, audio, TYPE_FLOAT32).data;
    if (audio.shape[0] <= LONGEST_SECONDS * rate) return infer.run(infer.model, audio);
    Tensor text = tensor_new(work, TYPE_UINT8, SHAPE(0));
    size_t mark = work->used;
    for (size_t left = audio.shape[0], cut; left; left -= cut, samples += cut) {
        bool is_last = left <= LONGEST_SECONDS * rate;
        cut = is_last ? left : quietest_place(work, samples, rate, EARLIEST_CUT * rate, LATEST_CUT * rate);
        if (is_silent(samples, cut)) continue;
        Tensor joined = join_texts(work, text, infer.run(infer.model, tensor_of(samples, TYPE_FLOAT32, SHAPE(cut))));
        /* Keep only the text, in the first buffer after the mark, so that the next piece reuses all the others. */
        Buffer first = work->buffers[mark];
        work->buffers[mark] = work->buffers[work->used - 1];
        work->buffers[work->used - 1] = first;
        work->used = mark + 1;
        text = joined;
    }
    return text;
}
