#include "steps/regions.h"

#include <math.h>

/* The pixels around one place on one axis. */
typedef struct { int count; size_t at[4]; double weight[4]; } Taps;
typedef struct { double x, y; } Point;

static double clipped(double value, double low, double high) { return fmin(fmax(value, low), high); }

static Point point_at(Tensor region, size_t column) {
    return (Point){tensor_get(&region, column), tensor_get(&region, column + 1)};
}

/* The cubic is OpenCV's. */
static Taps taps_at(double place, size_t length, bool is_cubic, bool repeats_edge) {
    Taps taps = {.count = is_cubic ? 4 : 2};
    place = clipped(place, -3, (double)length + 2);
    for (int i = 0; i < taps.count; i++) {
        double at = floor(place) + i - is_cubic, d = fabs(place - at), inside = clipped(at, 0, (double)length - 1);
        if (!is_cubic) taps.weight[i] = 1 - d;
        else taps.weight[i] = d <= 1 ? (1.25 * d - 2.25) * d * d + 1 : ((3.75 - 0.75 * d) * d - 6) * d + 3;
        if (!repeats_edge && inside != at) taps.weight[i] = 0;
        taps.at[i] = (size_t)inside;
    }
    return taps;
}

/* Writes each channel of the picture at one place. A whole number is the centre of a pixel. */
static void sample(const Tensor *pixels, Point place, bool is_cubic, bool repeats_edge, uint8_t *out) {
    size_t width = pixels->shape[2], channels = pixels->shape[3];
    Taps rows = taps_at(place.y, pixels->shape[1], is_cubic, repeats_edge);
    Taps columns = taps_at(place.x, width, is_cubic, repeats_edge);
    const uint8_t *bytes = pixels->type == TYPE_UINT8 ? pixels->data : NULL;
    for (size_t channel = 0; channel < channels; channel++) {
        double total = 0;
        for (int row = 0; row < rows.count; row++)
            for (int column = 0; column < columns.count; column++) {
                size_t at = (rows.at[row] * width + columns.at[column]) * channels + channel;
                total += (bytes ? bytes[at] : tensor_get(pixels, at)) * (rows.weight[row] * columns.weight[column]);
            }
        out[channel] = (uint8_t)rint(clipped(total, 0, 255));
    }
}

Tensor step_crop_box(Workspace *work, Tensor pixels, Tensor region) {
    Size size = picture_size_of(work, pixels);
    REQUIRE(work, tensor_count(region) >= 4);
    Point start = point_at(region, 0), end = point_at(region, 2);
    double width = (double)size.width, height = (double)size.height;
    double left = clipped(floor(start.x), 0, width - 1), top = clipped(floor(start.y), 0, height - 1);
    double right = clipped(ceil(end.x), left + 1, width), bottom = clipped(ceil(end.y), top + 1, height);
    pixels.shape[0] = 1;
    Size cropped = {(size_t)(bottom - top), (size_t)(right - left)};
    return whole_pixels(work, crop_pixels(work, pixels, (size_t)top, (size_t)left, cropped));
}

static Point mean_of_five(const Point *points) {
    Point sum = {0, 0};
    for (int i = 0; i < 5; i++) sum = (Point){sum.x + points[i].x, sum.y + points[i].y};
    return (Point){sum.x / 5, sum.y / 5};
}

Tensor step_align_face(Workspace *work, Tensor pixels, Tensor region, size_t height, size_t width) {
    Point wanted[5] = {{38.2946, 51.6963}, {73.5318, 51.5014}, {56.0252, 71.7366}, {41.5493, 92.3655}, {70.7299, 92.2041}};
    Point found[5];
    picture_size_of(work, pixels);
    REQUIRE(work, tensor_count(region) >= 16);
    double scale = (double)height / 112, margin = ((double)width - (double)height) / 2;
    for (size_t i = 0; i < 5; i++) {
        wanted[i] = (Point){wanted[i].x * scale + margin, wanted[i].y * scale};
        found[i] = point_at(region, 6 + 2 * i);
    }
    /* The least-squares similarity from the picture to the template, and then its inverse. */
    Point from = mean_of_five(found), to = mean_of_five(wanted);
    double along = 0, across = 0, spread = 0;
    for (int i = 0; i < 5; i++) {
        Point start = {found[i].x - from.x, found[i].y - from.y}, end = {wanted[i].x - to.x, wanted[i].y - to.y};
        along += start.x * end.x + start.y * end.y;
        across += start.x * end.y - start.y * end.x;
        spread += start.x * start.x + start.y * start.y;
    }
    double factor = spread / fmax(along * along + across * across, 1e-30), cosine = along * factor, sine = across * factor;
    Tensor face = tensor_new(work, TYPE_UINT8, SHAPE(1, height, width, pixels.shape[3]));
    uint8_t *out = face.data;
    for (size_t row = 0; row < height; row++)
        for (size_t column = 0; column < width; column++, out += pixels.shape[3]) {
            double u = (double)column - to.x, v = (double)row - to.y;
            sample(&pixels, (Point){cosine * u + sine * v + from.x, cosine * v - sine * u + from.y}, false, false, out);
        }
    return face;
}

static double distance(Point a, Point b) { return sqrt((a.x - b.x) * (a.x - b.x) + (a.y - b.y) * (a.y - b.y)); }

Tensor step_straighten(Workspace *work, Tensor pixels, Tensor region, bool turns_tall) {
    Size size = picture_size_of(work, pixels);
    REQUIRE(work, tensor_count(region) >= 8);
    Point a = point_at(region, 0), b = point_at(region, 2), c = point_at(region, 4), d = point_at(region, 6);
    double longest = (double)(size.height + size.width);
    size_t width = (size_t)clipped(fmax(distance(a, b), distance(c, d)), 1, longest);
    size_t height = (size_t)clipped(fmax(distance(d, a), distance(b, c)), 1, longest), channels = pixels.shape[3];
    /* The projective map from the unit square, after Heckbert. */
    Point first = {b.x - c.x, b.y - c.y}, second = {d.x - c.x, d.y - c.y};
    Point skew = {(a.x + c.x) - (b.x + d.x), (a.y + c.y) - (b.y + d.y)};
    double area = first.x * second.y - first.y * second.x;
    double g = area != 0 ? (skew.x * second.y - skew.y * second.x) / area : 0;
    double h = area != 0 ? (first.x * skew.y - first.y * skew.x) / area : 0;
    bool turns = turns_tall && (double)height >= 1.5 * (double)width;
    Tensor upright = tensor_new(work, TYPE_UINT8, SHAPE(1, turns ? width : height, turns ? height : width, channels));
    for (size_t row = 0; row < height; row++)
        for (size_t column = 0; column < width; column++) {
            double u = (double)column / (double)width, v = (double)row / (double)height;
            double depth = fmax(g * u + h * v + 1, 1e-9);
            Point place = {((b.x - a.x + g * b.x) * u + (d.x - a.x + h * d.x) * v + a.x) / depth,
                           ((b.y - a.y + g * b.y) * u + (d.y - a.y + h * d.y) * v + a.y) / depth};
            size_t at = turns ? (width - 1 - column) * height + row : row * width + column;
            sample(&pixels, place, true, true, (uint8_t *)upright.data + at * channels);
        }
    return upright;
}
