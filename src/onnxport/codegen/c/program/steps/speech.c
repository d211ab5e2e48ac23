#include "steps/speech.h"

#include <string.h>

#include "steps/scores.h"

#define PI 3.14159265358979323846
#define EARLIEST_CUT 14 /* Seconds. */
#define LATEST_CUT 24
#define FRAMES_A_SECOND 100
#define PAUSE_FRAMES 41
#define HOP_MS 16 /* A frame is two hops long, so a bin of its spectrum is 31.25 Hz wide. */
#define FIRST_BIN 4
#define BINS_IN_A_BAND 8
#define MOST_BANDS 13
#define SYLLABLE_FRAMES 8
#define REACH_FRAMES 40
#define RISE 3.2
#define POWER_FLOOR 1e-10
#define LONGEST_PAUSE 3 /* Seconds. */
#define MARGIN_FRAMES 50
#define MOST_SPANS (LONGEST_SECONDS / LONGEST_PAUSE + 1)

typedef struct { size_t start, end; } Utterance;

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

/* Adds the power of each band of one frame, by Goertzel's recurrence. `turns` has 2 cos(angle) for each bin. */
static void add_band_powers(const float *frame, size_t hop, const double *window, const double *turns, size_t bands,
                            double *powers) {
    double last[MOST_BANDS * BINS_IN_A_BAND] = {0}, before[MOST_BANDS * BINS_IN_A_BAND] = {0};
    for (size_t i = 0; i < 2 * hop; i++)
        for (size_t k = 0; k < bands * BINS_IN_A_BAND; k++) {
            double next = frame[i] * window[i] + turns[k] * last[k] - before[k];
            before[k] = last[k];
            last[k] = next;
        }
    for (size_t k = 0; k < bands * BINS_IN_A_BAND; k++) {
        double power = last[k] * last[k] + before[k] * before[k] - turns[k] * last[k] * before[k];
        powers[k / BINS_IN_A_BAND] += (power + POWER_FLOOR * (double)hop) * (double)(FIRST_BIN + k);
    }
}

/* Whether one or two of a syllable's frames hold half of their `sum`. They lie `bands` apart. */
static bool is_click(const double *powers, size_t bands, double sum) {
    double largest = 0, second = 0;
    for (size_t i = 0; i < SYLLABLE_FRAMES; i++) {
        second = fmax(second, fmin(largest, powers[i * bands]));
        largest = fmax(largest, powers[i * bands]);
    }
    return 2 * (largest + second) > sum;
}

/* Whether some band is louder from this frame on than both shortly before and shortly after, and has no click. */
static bool is_syllable(const double *powers, const double *sums, size_t frames, size_t bands, size_t frame) {
    for (size_t band = 0; band < bands; band++) {
        double here = sums[frame * bands + band], before = here, after = here;
        for (size_t i = 1; i <= REACH_FRAMES; i++) {
            if (i <= frame) before = fmin(before, sums[(frame - i) * bands + band]);
            if (frame + i < frames) after = fmin(after, sums[(frame + i) * bands + band]);
        }
        if (here > RISE * fmax(before, after) && !is_click(powers + frame * bands + band, bands, here)) return true;
    }
    return false;
}

/* A short sound may be a word or a knock, and alone a recogniser would take either for a word. Returns the new count. */
static size_t join_short_spans(Utterance *spans, size_t count, size_t shortest) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (kept && (spans[i].end - spans[i].start < shortest || spans[kept - 1].end - spans[kept - 1].start < shortest))
            spans[kept - 1].end = spans[i].end;
        else spans[kept++] = spans[i];
    }
    return kept;
}

/* Finds what lies between the long pauses of a piece, and returns their number. The level plays no part. */
static size_t find_utterances(Workspace *work, const float *audio, size_t count, size_t rate, Utterance *spans) {
    spans[0] = (Utterance){0, count};
    if (count < rate) return 1; /* Too short to judge. */
    size_t hop = rate * HOP_MS / 1000, longest = LONGEST_PAUSE * rate, found = 0;
    REQUIRE(work, hop >= FIRST_BIN + BINS_IN_A_BAND);
    size_t frames = count / hop - 1, bands = (hop - FIRST_BIN) / BINS_IN_A_BAND;
    if (bands > MOST_BANDS) bands = MOST_BANDS;
    double turns[MOST_BANDS * BINS_IN_A_BAND], *window = work_take(work, 2 * hop, sizeof *window);
    double *powers = work_take_zeros(work, frames * bands, sizeof *powers);
    for (size_t k = 0; k < bands * BINS_IN_A_BAND; k++) turns[k] = 2 * cos(PI * (double)(FIRST_BIN + k) / (double)hop);
    for (size_t i = 0; i < 2 * hop; i++) window[i] = 0.5 - 0.5 * cos(2 * PI * (double)i / (double)(2 * hop - 1));
    for (size_t i = 0; i < frames; i++) add_band_powers(audio + i * hop, hop, window, turns, bands, powers + i * bands);
    frames -= SYLLABLE_FRAMES - 1;
    double *sums = work_take_zeros(work, frames * bands, sizeof *sums);
    for (size_t i = 0; i < frames * bands; i++)
        for (size_t k = 0; k < SYLLABLE_FRAMES; k++) sums[i] += powers[i + k * bands];

    for (size_t i = 0; i < frames; i++) {
        if (!is_syllable(powers, sums, frames, bands, i)) continue;
        size_t place = (i + SYLLABLE_FRAMES / 2) * hop;
        if (!found || place - spans[found - 1].end > longest) spans[found++].start = place;
        spans[found - 1].end = place;
    }
    found = join_short_spans(spans, found, rate);
    for (size_t i = 0; i < found; i++) {
        spans[i].start = spans[i].start > longest ? spans[i].start - MARGIN_FRAMES * hop : 0;
        spans[i].end = count - spans[i].end > longest ? spans[i].end + MARGIN_FRAMES * hop : count;
    }
    return found;
}

Tensor step_transcribe_in_pieces(Workspace *work, Tensor audio, Infer infer, size_t rate) {
    REQUIRE(work, audio.rank == 1);
    float *samples = tensor_as(work, audio, TYPE_FLOAT32).data;
    Tensor text = tensor_new(work, TYPE_UINT8, SHAPE(0));
    size_t mark = work->used;
    for (size_t left = audio.shape[0], cut; left; left -= cut, samples += cut) {
        bool is_last = left <= LONGEST_SECONDS * rate;
        size_t used = work->used;
        Utterance spans[MOST_SPANS];
        cut = is_last ? left : quietest_place(work, samples, rate, EARLIEST_CUT * rate, LATEST_CUT * rate);
        size_t found = find_utterances(work, samples, cut, rate, spans);
        work->used = used;
        for (size_t i = 0; i < found; i++) {
            Tensor piece = tensor_of(samples + spans[i].start, TYPE_FLOAT32, SHAPE(spans[i].end - spans[i].start));
            text = join_texts(work, text, infer.run(infer.model, piece));
            /* Keep only the text, in the first buffer after the mark, so that the next piece reuses all the others. */
            Buffer first = work->buffers[mark];
            work->buffers[mark] = work->buffers[work->used - 1];
            work->buffers[work->used - 1] = first;
            work->used = mark + 1;
        }
    }
    return text;
}
