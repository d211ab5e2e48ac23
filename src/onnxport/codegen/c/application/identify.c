/* Enrols pictures in a gallery, or names the regions of pictures. It shows the gallery's calls in use. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "answer.h"
#include "files.h"
#include "model.h"

#define CLEARLY_LARGER 2

static Workspace files;
static model_context *context;
static model_gallery *gallery;
static onnxport_error error;
static char **given;
static int given_count;

static void require(bool has_worked) {
    if (!has_worked) work_fail(&files, "%s", error.message);
}

static model_result result_for(const char *path) {
    Tensor picture = read_picture(&files, path);
    int height = (int)picture.shape[1], width = (int)picture.shape[2];
    onnxport_frame frame = onnxport_frame_of(ONNXPORT_RGB, ONNXPORT_NOT_YUV, picture.data, width, height, 3 * (size_t)width);
    model_result result;
    require(model_process(context, &frame, &result, &error));
    return result;
}

/* Of the upright box around a region. Its row starts with x and y of its corners. */
static float area_of(const model_result *result, size_t region) {
    const float *row = (const float *)result->rows.data + region * result->rows.shape[1];
    float area = 1;
    for (int axis = 0; axis < 2; axis++) {
        float low = row[axis], high = low;
        for (int at = axis; at < 2 * REGION_CORNERS; at += 2) {
            if (row[at] < low) low = row[at];
            if (row[at] > high) high = row[at];
        }
        area *= high - low;
    }
    return area;
}

static size_t only_region(const model_result *result, const char *path) {
    for (size_t i = 0; i < result->count; i++) {
        size_t rivals = 0;
        for (size_t k = 0; k < result->count; k++) rivals += k != i && area_of(result, i) < CLEARLY_LARGER * area_of(result, k);
        if (!rivals) return i;
    }
    work_fail(&files, "%s shows %zu faces or objects. Give a picture of one, or where one is much the largest.", path,
              result->count);
}

static void enrol(const onnxport_settings *settings, const char *path, const char *name) {
    gallery = file_exists(path) ? model_gallery_load(settings, path, &error) : model_gallery_create(settings, &error);
    require(gallery);
    for (int i = 5; i < given_count; i++, files.used = 0) {
        model_result result = result_for(given[i]);
        require(model_gallery_enrol(gallery, name, model_embedding(&result, only_region(&result, given[i])), &error));
    }
    require(model_gallery_save(gallery, path, &error));
    fprintf(stderr, "Enrolled %s in %s.\n", name, path);
}

static void identify(const onnxport_settings *settings, const char *path) {
    bool has_own = given_count > 5 && !strcmp(given[3], "--match-threshold");
    char *end = NULL;
    float threshold = has_own ? strtof(given[4], &end) : model_match_threshold();
    if (end && *end) work_fail(&files, "%s is not a number such as 0.6.", given[4]);
    require((gallery = model_gallery_load(settings, path, &error)));
    for (int i = has_own ? 5 : 3; i < given_count; i++, files.used = 0) {
        model_result result = result_for(given[i]);
        puts(given[i]);
        if (!result.count) puts("  nothing found");
        for (size_t region = 0; region < result.count; region++) {
            model_match match;
            require(model_gallery_match(gallery, model_embedding(&result, region), threshold, &match, &error));
            print_region(&files, &result, region, printf);
            printf("  %s (%.2f)\n", match.name ? match.name : "unknown", match.similarity);
        }
    }
}

static void run(void *enrols) {
    onnxport_settings settings = onnxport_settings_of(given[1]);
    require((context = model_create(&settings, &error)));
    if (*(bool *)enrols) enrol(&settings, given[2], given[4]);
    else identify(&settings, given[2]);
}

int main(int count, char **arguments) {
    bool enrols = count > 3 && (!strcmp(arguments[3], "--enrol") || !strcmp(arguments[3], "--enroll"));
    if (count < (enrols ? 6 : 4)) {
        fputs("usage: identify BUNDLE GALLERY --enrol NAME PICTURE...\n", stderr);
        fputs("       identify BUNDLE GALLERY [--match-threshold X] PICTURE...\n", stderr);
        return 2;
    }
    given = arguments;
    given_count = count;
    bool has_worked = work_try(&files, run, &enrols);
    if (!has_worked) fprintf(stderr, "error: %s\n", files.error);
    model_gallery_destroy(gallery);
    model_destroy(context);
    work_free(&files);
    return !has_worked;
}
