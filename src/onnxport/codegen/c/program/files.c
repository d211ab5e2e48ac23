#include "files.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* As in `onnxport run`. */
#define AUDIO_BLOCK 65536u
#define CANCELLED 0.1

typedef struct { char *data; size_t size; } Bytes;

/* NumPy's names, in the order of Type. */
static const char *const TYPE_CODES[] = {"<f4", "<f2", "<f8", "|i1", "|u1", "<i2", "<u2", "<i4", "<i8", "|b1"};

bool file_exists(const char *path) {
    FILE *file = fopen(path, "rb");
    return file && !fclose(file);
}

const char *path_of(Workspace *work, const char *format, ...) {
    char *path = work_take(work, FILENAME_MAX, 1);
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, FILENAME_MAX, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= FILENAME_MAX) work_fail(work, "A path is too long. Choose a shorter one.");
    return path;
}

/* With a zero after the last byte, so that a header can be read as text. */
static Bytes read_bytes(Workspace *work, const char *path) {
    FILE *file = fopen(path, "rb");
    long size = file && (fgetc(file), !ferror(file)) && !fseek(file, 0, SEEK_END) ? ftell(file) : -1;
    int cause = errno;
    if (file) fclose(file); /* work_take may fail, and must not leave it open. */
    if (size < 0) work_fail(work, "%s cannot be read: %s.", path, strerror(cause));
    Bytes bytes = {work_take(work, (size_t)size + 1, 1), (size_t)size};
    bool is_whole = (file = fopen(path, "rb")) && fread(bytes.data, 1, bytes.size, file) == bytes.size;
    if (file) fclose(file);
    if (!is_whole) work_fail(work, "%s changed while it was read. Try again.", path);
    bytes.data[size] = 0;
    return bytes;
}

const char *read_text(Workspace *work, const char *path) { return read_bytes(work, path).data; }

static void write_bytes(Workspace *work, const char *path, Bytes head, Bytes body) {
    FILE *file = fopen(path, "wb");
    bool is_whole = file && fwrite(head.data, 1, head.size, file) == head.size;
    is_whole = is_whole && fwrite(body.data, 1, body.size, file) == body.size;
    if ((file && fclose(file)) || !is_whole) work_fail(work, "%s cannot be written: %s.", path, strerror(errno));
}

static size_t little_endian(const char *bytes, size_t count) {
    size_t value = 0;
    while (count--) value = value << 8 | (unsigned char)bytes[count];
    return value;
}

Tensor read_npy(Workspace *work, const char *path) {
    Bytes file = read_bytes(work, path);
    size_t start = file.size > 10 && !memcmp(file.data, "\223NUMPY\1", 7) ? 10 + little_endian(file.data + 8, 2) : 0;
    if (start <= 10 || start > file.size) work_fail(work, "%s is not a .npy file. Save it with numpy.save.", path);
    file.data[start - 1] = 0;
    char *header = file.data + 10, *at = strstr(header, "'shape': (");
    size_t type = 0, shape[MAX_RANK];
    while (type < COUNT(TYPE_CODES) && !strstr(header, TYPE_CODES[type])) type++;
    if (!at || type == COUNT(TYPE_CODES) || !strstr(header, "'fortran_order': False"))
        work_fail(work, "%s has a type or an order that this program does not read. Save plain numbers in C order.", path);
    int rank = 0;
    double bytes = (double)type_size((Type)type);
    for (at += strlen("'shape': ("); isdigit((unsigned char)*at) && rank < MAX_RANK; at += strspn(at, ", "))
        bytes *= (double)(shape[rank++] = strtoul(at, &at, 10));
    if (*at != ')' || bytes != (double)(file.size - start)) work_fail(work, "%s is damaged. Save it again.", path);
    return tensor_of(memmove(file.data, file.data + start, file.size - start), (Type)type, rank, shape);
}

void write_npy(Workspace *work, const char *path, Tensor tensor) {
    if (tensor.scale) tensor = tensor_as(work, tensor, TYPE_FLOAT32);
    char head[320] = "\223NUMPY\1\0\66\1"; /* Version 1.0, and 310 bytes of text. */
    int length = 10 + sprintf(head + 10, "{'descr': '%s', 'fortran_order': False, 'shape': (", TYPE_CODES[tensor.type]);
    for (int axis = 0; axis < tensor.rank; axis++) length += sprintf(head + length, "%zu,", tensor.shape[axis]);
    length += sprintf(head + length, ")}");
    memset(head + length, ' ', sizeof head - (size_t)length);
    head[sizeof head - 1] = '\n';
    write_bytes(work, path, (Bytes){head, sizeof head}, (Bytes){tensor.data, tensor_bytes(tensor)});
}

void write_text(Workspace *work, const char *path, Tensor text) {
    write_bytes(work, path, (Bytes){text.data, tensor_bytes(text)}, (Bytes){(char[]){'\n'}, 1});
}

static size_t header_number(char **at) {
    while (isspace((unsigned char)**at) || **at == '#') *at += **at == '#' ? strcspn(*at, "\n") : 1;
    return isdigit((unsigned char)**at) ? strtoul(*at, at, 10) : 0;
}

Tensor read_picture(Workspace *work, const char *path) {
    Bytes file = read_bytes(work, path);
    size_t channels = !strncmp(file.data, "P6", 2) ? 3 : !strncmp(file.data, "P5", 2) ? 1 : 0;
    char *at = file.data + (channels ? 2 : file.size);
    size_t width = header_number(&at), height = header_number(&at), white = header_number(&at);
    size_t start = (size_t)(at - file.data) + 1;
    if (!width || !height || white != 255 || (double)width * height * channels + start > (double)file.size)
        work_fail(work, "%s is not a whole 8-bit PPM or PGM file. Convert it with: ffmpeg -i IN picture.ppm", path);
    Tensor pixels = tensor_new(work, TYPE_UINT8, SHAPE(1, height, width, 3));
    for (size_t i = 0; i < height * width * 3; i++)
        ((char *)pixels.data)[i] = file.data[start + (channels == 3 ? i : i / 3)];
    return pixels;
}

Tensor read_cloud(Workspace *work, const char *path, size_t columns) {
    Bytes file = read_bytes(work, path);
    if (file.size % (columns * sizeof(float)))
        work_fail(work, "%s does not hold float32 points of %zu columns. Set the columns in bundle.c.", path, columns);
    return tensor_of(file.data, TYPE_FLOAT32, SHAPE(file.size / (columns * sizeof(float)), columns));
}

static double pcm_value(const char *pcm, size_t index) {
    return ((double)(little_endian(pcm + 2 * index, 2) ^ 0x8000) - 32768) / 32768;
}

/* The mean of the channels. Where they cancel, as with a reversed wire, the first channel. */
static void to_mono(const char *pcm, size_t count, size_t channels, float *mono) {
    double mean_level = 0, first_level = 0;
    for (size_t i = 0; i < count; i++) {
        double sum = 0;
        for (size_t c = 0; c < channels; c++) sum += pcm_value(pcm, i * channels + c);
        mono[i] = (float)(sum / (double)channels);
        mean_level += fabs(sum / (double)channels);
        first_level += fabs(pcm_value(pcm, i * channels));
    }
    if (mean_level < CANCELLED * first_level)
        for (size_t i = 0; i < count; i++) mono[i] = (float)pcm_value(pcm, i * channels);
}

Tensor read_audio(Workspace *work, const char *path, size_t rate) {
    Bytes file = read_bytes(work, path);
    size_t channels = 0, size;
    for (size_t at = 12; at + 8 <= file.size && !memcmp(file.data, "RIFF", 4); at += 8 + size + size % 2) {
        const char *chunk = file.data + at + 8;
        size = little_endian(chunk - 4, 4);
        if (size > file.size - at - 8) size = file.size - at - 8;
        if (!memcmp(chunk - 8, "fmt ", 4) && size >= 16 && little_endian(chunk + 4, 4) == rate)
            channels = little_endian(chunk + 14, 2) == 16 ? little_endian(chunk + 2, 2) : 0;
        if (memcmp(chunk - 8, "data", 4) || !channels || size < 2 * channels) continue;
        Tensor audio = tensor_new(work, TYPE_FLOAT32, SHAPE(size / (2 * channels)));
        for (size_t start = 0; start < audio.shape[0]; start += AUDIO_BLOCK) {
            size_t count = audio.shape[0] - start < AUDIO_BLOCK ? audio.shape[0] - start : AUDIO_BLOCK;
            to_mono(chunk + 2 * channels * start, count, channels, (float *)audio.data + start);
        }
        return audio;
    }
    work_fail(work, "%s is not a 16-bit WAV file at %zu Hz. Convert it with: ffmpeg -i IN -ar %zu speech.wav", path,
              rate, rate);
}
