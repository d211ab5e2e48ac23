/* The gallery. Its file has the magic, the build's digest, the size of an embedding and the count as uint32, and then
   the entries. The processor must be little-endian. */
#define _POSIX_C_SOURCE 200809L

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"
#include "sha256.h"

#define NAME_BYTES 128
#define NO_MEMORY "There is not enough memory."

static const char MAGIC[] = "onnxport gallery 1\n";
static const struct { const char *name, *sha256; } BUILD_FILES[] = GALLERY_FILES;

typedef struct { char name[NAME_BYTES]; float embedding[EMBEDDING_SIZE]; } Entry;
typedef struct { char build[64]; uint32_t size, count; } Header;
struct model_gallery { Entry *entries; size_t count, capacity; };

static bool refuse(onnxport_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return false;
}

size_t model_embedding_size(void) { return EMBEDDING_SIZE; }

float model_match_threshold(void) { return (float)MATCH_THRESHOLD; }

const float *model_embedding(const model_result *result, size_t region) {
    return result && region < result->count ? result->answers[region].outputs[0].tensor.data : NULL;
}

/* The caller frees it. */
static char *joined(const char *start, const char *middle, const char *end) {
    char *text = malloc(strlen(start) + strlen(middle) + strlen(end) + 1);
    if (text) sprintf(text, "%s%s%s", start, middle, end);
    return text;
}

static bool hash_file(const onnxport_settings *settings, const char *name, Sha256 *hash) {
    if (!settings->folder) {
        for (size_t i = 0; i < settings->file_count; i++) {
            const onnxport_file *file = &settings->files[i];
            if (!file->name || !file->data || strcmp(file->name, name)) continue;
            sha256_add(hash, file->data, file->size);
            return true;
        }
        return false;
    }
    char *path = joined(settings->folder, "/", name), block[4096];
    FILE *file = path ? fopen(path, "rb") : NULL;
    free(path);
    if (!file) return false;
    for (size_t count; (count = fread(block, 1, sizeof block, file));) sha256_add(hash, block, count);
    bool is_whole = !ferror(file);
    fclose(file);
    return is_whole;
}

static bool manifest_has(const char *folder, const char *text, bool without_manifest) {
    char *path = joined(folder, "/", "onnxport.json"), line[256];
    FILE *file = path ? fopen(path, "rb") : NULL;
    free(path);
    if (!file) return without_manifest;
    bool is_found = false;
    while (!is_found && fgets(line, sizeof line, file)) is_found = strstr(line, text) != NULL;
    fclose(file);
    return is_found;
}

/* Two builds can have the same model files, and other steps or another threshold. Only a manifest can show that. */
static bool has_own_manifest(const char *folder, onnxport_error *error) {
    if (!manifest_has(folder, GALLERY_BUILD, true))
        return refuse(error, "%s has other processing steps than this library. Run `onnxport code` again.", folder);
    if (manifest_has(folder, "\"match_threshold\":", false) && !manifest_has(folder, MATCH_THRESHOLD_LINE, true))
        return refuse(error, "%s has another match threshold than this library. Run `onnxport code` again. "
                             "Saved galleries stay valid.", folder);
    return true;
}

/* The models may have been replaced since this library was generated. Its digest and threshold would then be wrong. */
static bool has_own_files(const onnxport_settings *settings, onnxport_error *error) {
    if (!settings || !settings->folder == !settings->files) return refuse(error, "The settings need a folder or files, and not both.");
    for (size_t i = 0; BUILD_FILES[i].name; i++) {
        Sha256 hash = sha256_start();
        char digest[65];
        if (!hash_file(settings, BUILD_FILES[i].name, &hash)) return refuse(error, "%s cannot be read.", BUILD_FILES[i].name);
        sha256_finish(&hash, digest);
        if (strcmp(digest, BUILD_FILES[i].sha256))
            return refuse(error, "%s is from another build than this library. Run `onnxport code` again.", BUILD_FILES[i].name);
    }
    return !settings->folder || has_own_manifest(settings->folder, error);
}

model_gallery *model_gallery_create(const onnxport_settings *settings, onnxport_error *error) {
    if (!has_own_files(settings, error)) return NULL;
    model_gallery *gallery = calloc(1, sizeof *gallery);
    if (!gallery) refuse(error, NO_MEMORY);
    return gallery;
}

void model_gallery_destroy(model_gallery *gallery) {
    if (gallery) free(gallery->entries);
    free(gallery);
}

static bool add_entry(model_gallery *gallery, const Entry *entry, onnxport_error *error) {
    if (gallery->count == gallery->capacity) {
        size_t capacity = 2 * gallery->capacity + 16;
        bool fits = capacity <= UINT32_MAX / 2 && capacity <= SIZE_MAX / 2 / sizeof *entry;
        Entry *entries = fits ? realloc(gallery->entries, capacity * sizeof *entry) : NULL;
        if (!entries) return refuse(error, NO_MEMORY);
        gallery->entries = entries;
        gallery->capacity = capacity;
    }
    gallery->entries[gallery->count++] = *entry;
    return true;
}

static double dot(const float *first, const float *second) {
    double sum = 0;
    for (size_t i = 0; i < EMBEDDING_SIZE; i++) sum += (double)first[i] * second[i];
    return sum;
}

bool model_gallery_enrol(model_gallery *gallery, const char *name, const float *embedding, onnxport_error *error) {
    if (!gallery || !name || !embedding) return refuse(error, "The gallery, the name or the embedding is NULL.");
    if (!*name || strlen(name) >= NAME_BYTES) return refuse(error, "A name must have 1 to %d bytes.", NAME_BYTES - 1);
    double length = sqrt(dot(embedding, embedding));
    if (!isfinite(length) || length == 0) return refuse(error, "The embedding is all zeros, or is not finite.");
    Entry entry = {{0}, {0}};
    strcpy(entry.name, name);
    for (size_t i = 0; i < EMBEDDING_SIZE; i++) entry.embedding[i] = (float)(embedding[i] / length);
    return add_entry(gallery, &entry, error);
}

size_t model_gallery_remove(model_gallery *gallery, const char *name) {
    if (!gallery || !name || strlen(name) >= NAME_BYTES) return 0;
    char unwanted[NAME_BYTES]; /* `name` may lie in an entry that moves. */
    strcpy(unwanted, name);
    size_t before = gallery->count;
    gallery->count = 0;
    for (size_t i = 0; i < before; i++)
        if (strcmp(gallery->entries[i].name, unwanted)) gallery->entries[gallery->count++] = gallery->entries[i];
    return before - gallery->count;
}

bool model_gallery_match(const model_gallery *gallery, const float *embedding, float threshold, model_match *match,
                         onnxport_error *error) {
    if (match) *match = (model_match){NULL, -1};
    if (!gallery || !embedding || !match) return refuse(error, "The gallery, the embedding or the match is NULL.");
    if (!(threshold > 0 && threshold <= 1))
        return refuse(error, "The threshold must be above 0, and at most 1. To measure one, build with 60 or more labelled pictures.");
    double length = sqrt(dot(embedding, embedding)), best = -1;
    const char *nearest = NULL;
    for (size_t i = 0; i < gallery->count && isfinite(length) && length > 0; i++) {
        double cosine = fmin(dot(embedding, gallery->entries[i].embedding) / length, 1);
        if (cosine <= best) continue;
        best = cosine;
        nearest = gallery->entries[i].name;
    }
    *match = (model_match){best >= threshold ? nearest : NULL, (float)best};
    return true;
}

static bool read_entries(model_gallery *gallery, FILE *file, const char *path, onnxport_error *error) {
    char magic[sizeof MAGIC - 1];
    Header header;
    if (!fread(magic, sizeof magic, 1, file) || memcmp(magic, MAGIC, sizeof magic) || !fread(&header, sizeof header, 1, file))
        return refuse(error, "%s is not a gallery.", path);
    if (memcmp(header.build, GALLERY_BUILD, sizeof header.build))
        return refuse(error, "%s was made by another build, whose embeddings cannot be compared. "
                             "Enrol everyone again, into a new file.", path);
    Entry entry;
    while (header.size == EMBEDDING_SIZE && gallery->count < header.count && fread(&entry, sizeof entry, 1, file)) {
        if (entry.name[NAME_BYTES - 1] || !(fabs(dot(entry.embedding, entry.embedding) - 1) < 1e-3)) break;
        if (!add_entry(gallery, &entry, error)) return false;
    }
    return (gallery->count == header.count && fgetc(file) == EOF) || refuse(error, "%s is damaged. Restore it.", path);
}

model_gallery *model_gallery_load(const onnxport_settings *settings, const char *path, onnxport_error *error) {
    FILE *file = path ? fopen(path, "rb") : NULL;
    if (!file) {
        refuse(error, "%s cannot be read: %s.", path ? path : "NULL", strerror(path ? errno : EINVAL));
        return NULL;
    }
    model_gallery *gallery = model_gallery_create(settings, error);
    bool is_read = gallery && read_entries(gallery, file, path, error);
    fclose(file);
    if (is_read) return gallery;
    model_gallery_destroy(gallery);
    return NULL;
}

static bool write_entries(const model_gallery *gallery, FILE *file) {
    Header header = {.size = EMBEDDING_SIZE, .count = (uint32_t)gallery->count};
    memcpy(header.build, GALLERY_BUILD, sizeof header.build);
    return fwrite(MAGIC, sizeof MAGIC - 1, 1, file) && fwrite(&header, sizeof header, 1, file) &&
           (!gallery->count || fwrite(gallery->entries, sizeof(Entry), gallery->count, file) == gallery->count) &&
           !fflush(file) && !fsync(fileno(file));
}

bool model_gallery_save(const model_gallery *gallery, const char *path, onnxport_error *error) {
    if (!gallery || !path) return refuse(error, "The gallery or the path is NULL.");
    char *draft = joined(path, ".", "XXXXXX");
    if (!draft) return refuse(error, NO_MEMORY);
    int descriptor = mkstemp(draft);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    bool is_saved = file && write_entries(gallery, file);
    if (file) is_saved &= !fclose(file);
    is_saved = is_saved && !rename(draft, path);
    if (!is_saved) {
        refuse(error, "%s cannot be written: %s.", path, strerror(errno));
        if (descriptor >= 0 && !file) close(descriptor);
        if (descriptor >= 0) remove(draft);
    }
    free(draft);
    return is_saved;
}
