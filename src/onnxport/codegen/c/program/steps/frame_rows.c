/* A row of the input needs one or two rows of the frame. Only the columns that it needs are picked from them, converted
   and blended, in buffers that stay in the cache.

   The loops are plain C that a compiler turns into vector code. On x86 they are compiled a second time for AVX2.
   Intrinsics do what compilers do not: the picking, and floats on 32-bit ARM. ONNXPORT_NO_SIMD leaves all that out. */
#include "steps/frame_rows.h"

#include <string.h>

#if !defined(ONNXPORT_NO_SIMD) && defined(__GNUC__) && defined(__x86_64__)
#include <immintrin.h>
#define WITH_AVX2 __attribute__((target("avx2")))
#elif !defined(ONNXPORT_NO_SIMD) && defined(__ARM_NEON)
#include <arm_neon.h>
#define WITH_NEON
#endif

#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define LOOP static inline __attribute__((always_inline))
#else
#define LOOP static inline
#endif

#define LANES 16
#define MOST_SHUFFLES 12 /* With more, single bytes are as fast. */
#define NOT_PICKED 0x80  /* Both instruction sets give a zero for this index. */
#define NO_ROW SIZE_MAX

typedef struct { size_t row; uint8_t *channels[3]; } Line;
/* `rgb` has the last even and the last odd row of the source. `yuv.row` is that of its chroma. */
typedef struct { Line yuv, rgb[2], blended; } Lines;

static bool has_vectors(void) {
#if defined(WITH_AVX2)
    return __builtin_cpu_supports("avx2");
#elif defined(WITH_NEON)
    return true;
#else
    return false;
#endif
}

/* Returns how many loads hold these 16 bytes. Writes their starts and masks, unless `starts` is NULL.
   It takes every second place, since the loads of a block's two halves alternate. */
static size_t plan_loads(const uint32_t *offsets, size_t row_bytes, uint32_t *starts, uint8_t *masks) {
    size_t loads = 0;
    for (size_t i = 0; i < LANES; loads++) {
        uint32_t start = offsets[i] < row_bytes - LANES ? offsets[i] : (uint32_t)(row_bytes - LANES);
        if (starts) starts[2 * loads] = start;
        for (; i < LANES && offsets[i] < start + LANES; i++)
            if (starts) masks[2 * loads * LANES + i] = (uint8_t)(offsets[i] - start);
    }
    return loads;
}

Picks picks_of(Workspace *work, const uint32_t *offsets, size_t count, size_t row_bytes) {
    uint32_t *starts = work_take_zeros(work, count / LANES * MOST_SHUFFLES, sizeof *starts);
    uint8_t *masks = work_take(work, count, MOST_SHUFFLES);
    Picks picks = {count, 0, offsets, starts, masks};
    if (!has_vectors() || row_bytes < LANES) return picks;
    size_t most = 0;
    for (size_t i = 0; i < count; i += LANES) {
        size_t loads = plan_loads(offsets + i, row_bytes, NULL, NULL);
        if (loads > most) most = loads;
    }
    if (most > MOST_SHUFFLES) return picks;
    picks.shuffles = most; /* The same for all, so the processor predicts the loop's branch. */
    memset(masks, NOT_PICKED, count * most);
    for (size_t half = 0; half < count / LANES; half++) {
        size_t first = half / 2 * 2 * most + half % 2;
        plan_loads(offsets + half * LANES, row_bytes, starts + first, masks + first * LANES);
    }
    return picks;
}

#if defined(WITH_AVX2)

WITH_AVX2 static void shuffle(Picks picks, const uint8_t *row, uint8_t *to) {
    for (size_t i = 0; i < picks.count; i += 2 * LANES) {
        __m256i picked = _mm256_setzero_si256();
        for (size_t load = 0; load < picks.shuffles; load++, picks.starts += 2, picks.masks += 2 * LANES) {
            __m256i bytes = _mm256_castsi128_si256(_mm_loadu_si128((const void *)(row + picks.starts[0])));
            bytes = _mm256_inserti128_si256(bytes, _mm_loadu_si128((const void *)(row + picks.starts[1])), 1);
            picked = _mm256_or_si256(picked, _mm256_shuffle_epi8(bytes, _mm256_loadu_si256((const void *)picks.masks)));
        }
        _mm256_storeu_si256((void *)(to + i), picked);
    }
}

#elif defined(WITH_NEON)

LOOP uint8x16_t shuffled(const uint8_t *from, const uint8_t *places) {
    uint8x16_t bytes = vld1q_u8(from), mask = vld1q_u8(places);
#ifdef __aarch64__
    return vqtbl1q_u8(bytes, mask);
#else
    uint8x8x2_t table = {{vget_low_u8(bytes), vget_high_u8(bytes)}};
    return vcombine_u8(vtbl2_u8(table, vget_low_u8(mask)), vtbl2_u8(table, vget_high_u8(mask)));
#endif
}

static void shuffle(Picks picks, const uint8_t *row, uint8_t *to) {
    for (size_t i = 0; i < picks.count; i += 2 * LANES) {
        uint8x16_t first = vdupq_n_u8(0), second = first;
        for (size_t load = 0; load < picks.shuffles; load++, picks.starts += 2, picks.masks += 2 * LANES) {
            first = vorrq_u8(first, shuffled(row + picks.starts[0], picks.masks));
            second = vorrq_u8(second, shuffled(row + picks.starts[1], picks.masks + LANES));
        }
        vst1q_u8(to + i, first);
        vst1q_u8(to + i + LANES, second);
    }
}

#endif

static void pick(const Source *source, size_t y, uint8_t *restrict to) {
    const uint8_t *row = source->plane + (y >> source->y_shift) * source->stride;
    Picks picks = source->picks;
#if defined(WITH_AVX2) || defined(WITH_NEON)
    if (picks.shuffles) {
        shuffle(picks, row, to);
        return;
    }
#endif
    for (size_t i = 0; i < picks.count; i++) to[i] = row[picks.offsets[i]];
}

/* A sample times a factor of the matrix, in 32nds of a level. So all sums fit into 16 bits. */
LOOP uint16_t times(uint16_t sample, uint16_t factor) { return (uint16_t)((uint32_t)(uint16_t)(sample << 8) * factor >> 16); }

LOOP uint8_t level_of(int sum) {
    int16_t level = (int16_t)((int16_t)sum >> 5);
    level = level < 0 ? 0 : level;
    return (uint8_t)(level > 255 ? 255 : level);
}

LOOP void to_rgb(YuvMatrix matrix, size_t count, const uint8_t *restrict y, const uint8_t *restrict u,
                 const uint8_t *restrict v, uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue) {
    int start = 16 - times(matrix.black, matrix.luma); /* With half a level, to round. */
    int16_t red_start = (int16_t)(start - times(128, matrix.red_v));
    int16_t green_start = (int16_t)(start + times(128, matrix.green_u) + times(128, matrix.green_v));
    int16_t blue_start = (int16_t)(start - times(128, matrix.blue_u));
    for (size_t i = 0; i < count / ROW_BLOCK * ROW_BLOCK; i++) {
        uint16_t luma = times(y[i], matrix.luma);
        red[i] = level_of(luma + red_start + times(v[i], matrix.red_v));
        green[i] = level_of(luma + green_start - times(u[i], matrix.green_u) - times(v[i], matrix.green_v));
        blue[i] = level_of(luma + blue_start + times(u[i], matrix.blue_u));
    }
}

/* The picked columns of a row of the frame, in RGB. */
LOOP const Line *line_at(const RowPlan *plan, Lines *lines, size_t y) {
    Line *line = &lines->rgb[y % 2], *yuv = &lines->yuv;
    if (line->row == y) return line;
    line->row = y;
    if (!plan->is_yuv) {
        for (size_t c = 0; c < 3; c++) pick(&plan->sources[c], y, line->channels[c]);
        return line;
    }
    size_t chroma_row = y >> plan->sources[1].y_shift;
    for (size_t c = 0; c < (yuv->row == chroma_row ? 1 : 3); c++) pick(&plan->sources[c], y, yuv->channels[c]);
    yuv->row = chroma_row;
    to_rgb(plan->matrix, plan->picked, yuv->channels[0], yuv->channels[1], yuv->channels[2], line->channels[0],
           line->channels[1], line->channels[2]);
    return line;
}

/* As lrintf, which compilers do not vectorise. After the addition, the lowest bits of the float are the whole number. */
LOOP uint8_t rounded(float value) {
    uint32_t bits;
    value += 0x1p23f;
    memcpy(&bits, &value, sizeof bits);
    return (uint8_t)bits;
}

#if defined(WITH_NEON) && !defined(__aarch64__)

LOOP float32x4_t four_floats(uint8x8_t bytes, int half) {
    uint16x8_t wide = vmovl_u8(bytes);
    return vcvtq_f32_u32(vmovl_u16(half ? vget_high_u16(wide) : vget_low_u16(wide)));
}

LOOP float32x4_t mix_four(float32x4_t below, float32x4_t above, float32x4_t weight) {
    return vaddq_f32(vmulq_f32(below, vsubq_f32(vdupq_n_f32(1), weight)), vmulq_f32(above, weight));
}

LOOP void blend(size_t count, const uint8_t *top, const uint8_t *bottom, size_t right, float down, const float *across,
                uint8_t *to) {
    for (size_t i = 0; i < count; i += 8) {
        uint8x8_t corners[] = {vld1_u8(top + i), vld1_u8(bottom + i), vld1_u8(top + right + i), vld1_u8(bottom + right + i)};
        uint16x4_t halves[2];
        for (int half = 0; half < 2; half++) {
            float32x4_t first = mix_four(four_floats(corners[0], half), four_floats(corners[1], half), vdupq_n_f32(down));
            float32x4_t second = mix_four(four_floats(corners[2], half), four_floats(corners[3], half), vdupq_n_f32(down));
            float32x4_t value = mix_four(first, second, vld1q_f32(across + i + 4 * half));
            halves[half] = vmovn_u32(vreinterpretq_u32_f32(vaddq_f32(value, vdupq_n_f32(0x1p23f))));
        }
        vst1_u8(to + i, vmovn_u16(vcombine_u16(halves[0], halves[1])));
    }
}

#else

/* The columns to the right lie `right` places further on. The order of the operations is that of step_letterbox. */
LOOP void blend(size_t count, const uint8_t *restrict top, const uint8_t *restrict bottom, size_t right, float down,
                const float *restrict across, uint8_t *restrict to) {
    for (size_t i = 0; i < count / ROW_BLOCK * ROW_BLOCK; i++)
        to[i] = rounded(mix(mix(top[i], bottom[i], down), mix(top[right + i], bottom[right + i], down), across[i]));
}

#endif

/* What `blend` gives for weights of 0.5, without floats. A tie goes to the even number. */
LOOP void average(size_t count, const uint8_t *restrict top, const uint8_t *restrict bottom, size_t right,
                  uint8_t *restrict to) {
    for (size_t i = 0; i < count / ROW_BLOCK * ROW_BLOCK; i++) {
        uint16_t sum = (uint16_t)(top[i] + bottom[i] + top[right + i] + bottom[right + i]);
        to[i] = (uint8_t)((uint16_t)(sum + 1 + (sum >> 2 & 1)) >> 2);
    }
}

LOOP void blend_row(const RowPlan *plan, Lines *lines, Tap tap) {
    const Line *top = line_at(plan, lines, tap.below), *bottom = tap.weight ? line_at(plan, lines, tap.above) : top;
    size_t right = plan->picked - plan->padded;
    for (size_t c = 0; c < 3; c++) {
        uint8_t *to = lines->blended.channels[c] + plan->columns.first;
        const uint8_t *upper = top->channels[c], *lower = bottom->channels[c];
        if (top == bottom && !right) memcpy(to, upper, plan->padded);
        else if (plan->columns_are_midway && tap.weight == 0.5f) average(plan->padded, upper, lower, right, to);
        else blend(plan->padded, upper, lower, right, tap.weight, plan->column_weights, to);
        memset(to + plan->columns.count, plan->pad_value, ROW_BLOCK); /* The last block has run into the padding. */
    }
}

LOOP void to_grey(size_t count, const uint8_t *restrict red, const uint8_t *restrict green, const uint8_t *restrict blue,
                  uint8_t *restrict grey) {
    for (size_t i = 0; i < count; i++) grey[i] = rounded(red[i] * 0.299f + green[i] * 0.587f + blue[i] * 0.114f);
}

LOOP void interleave(size_t count, const uint8_t *restrict first, const uint8_t *restrict second,
                     const uint8_t *restrict third, uint8_t *restrict to) {
    for (size_t i = 0; i < count; i++) {
        to[3 * i] = first[i];
        to[3 * i + 1] = second[i];
        to[3 * i + 2] = third[i];
    }
}

/* With a constant `size`, each copy is one instruction. */
static inline void look_up(size_t count, const uint8_t *restrict from, const char *restrict table, size_t table_step,
                           char *restrict to, size_t step, size_t size) {
    for (size_t i = 0; i < count; i++) memcpy(to + i * step, table + from[i] * table_step, size);
}

static char *target_row(const RowPlan *plan, size_t plane, size_t y) {
    return (char *)plan->target.data + (plane * plan->size.height + y) * plan->target.stride;
}

static void store_channel(const RowPlan *plan, size_t c, const uint8_t *from, size_t y) {
    size_t width = plan->size.width, channels = plan->levels.shape[3], size = type_size(plan->levels.type);
    const char *table = (const char *)plan->levels.data + c * size;
    char *to = plan->is_planar ? target_row(plan, c, y) : target_row(plan, 0, y) + c * size;
    size_t step = plan->is_planar ? size : channels * size;
    if (plan->keeps_levels && step == 1) memcpy(to, from, width);
    else if (size == 4) look_up(width, from, table, channels * 4, to, step, 4);
    else if (size == 2) look_up(width, from, table, channels * 2, to, step, 2);
    else if (size == 1) look_up(width, from, table, channels, to, step, 1);
    else look_up(width, from, table, channels * size, to, step, size);
}

LOOP void store_row(const RowPlan *plan, const Line *line, uint8_t *grey, size_t y) {
    bool is_bgr = plan->order == ORDER_BGR;
    const uint8_t *from[] = {line->channels[is_bgr ? 2 : 0], line->channels[1], line->channels[is_bgr ? 0 : 2]};
    if (plan->order == ORDER_GREY) {
        to_grey(plan->size.width, from[0], from[1], from[2], grey);
        store_channel(plan, 0, grey, y);
    } else if (plan->keeps_levels && !plan->is_planar) {
        interleave(plan->size.width, from[0], from[1], from[2], (uint8_t *)target_row(plan, 0, y));
    } else {
        for (size_t c = 0; c < 3; c++) store_channel(plan, c, from[c], y);
    }
}

static void copy_row(const RowPlan *plan, size_t from, size_t to) {
    size_t channels = plan->levels.shape[3], planes = plan->is_planar ? channels : 1;
    size_t bytes = plan->size.width * channels / planes * type_size(plan->levels.type);
    for (size_t plane = 0; plane < planes; plane++) memcpy(target_row(plan, plane, to), target_row(plan, plane, from), bytes);
}

LOOP void all_rows(const RowPlan *plan, Lines *lines, uint8_t *grey) {
    size_t padding_row = NO_ROW;
    for (size_t y = 0; y < plan->size.height; y++) {
        size_t row = y - plan->rows.first; /* Above the picture, this wraps around to a large one. */
        if (row < plan->rows.count) {
            blend_row(plan, lines, plan->rows.taps[row]);
        } else if (padding_row == NO_ROW) {
            for (size_t c = 0; c < 3; c++) memset(lines->blended.channels[c], plan->pad_value, plan->size.width);
            padding_row = y;
        } else {
            copy_row(plan, padding_row, y);
            continue;
        }
        store_row(plan, &lines->blended, grey, y);
    }
}

#ifdef WITH_AVX2
WITH_AVX2 static void all_rows_with_avx2(const RowPlan *plan, Lines *lines, uint8_t *grey) { all_rows(plan, lines, grey); }
#endif

static Line new_line(Workspace *work, size_t length, uint8_t value) {
    uint8_t *bytes = memset(work_take(work, 3, length), value, 3 * length);
    return (Line){NO_ROW, {bytes, bytes + length, bytes + 2 * length}};
}

void write_rows(Workspace *work, const RowPlan *plan) {
    Lines lines;
    lines.yuv = new_line(work, 2 * plan->padded, 0);
    lines.rgb[0] = new_line(work, 2 * plan->padded, 0);
    lines.rgb[1] = new_line(work, 2 * plan->padded, 0);
    lines.blended = new_line(work, plan->size.width + ROW_BLOCK, plan->pad_value);
    uint8_t *grey = work_take(work, plan->size.width, 1);
#ifdef WITH_AVX2
    if (has_vectors()) {
        all_rows_with_avx2(plan, &lines, grey);
        return;
    }
#endif
    all_rows(plan, &lines, grey);
}
