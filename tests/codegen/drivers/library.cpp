// An application with two libraries: library SCENARIO BOXES_BUNDLE EMBEDDING_BUNDLE FRAMES WIDTH HEIGHT
// FRAMES holds RGB pictures. `boxes` has that prefix, and the embedding has the default one.
#include <cstdio>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "boxes.h"
#include "model.h"

namespace {

onnxport_error error;
onnxport_settings for_boxes, for_embedding;
std::vector<onnxport_frame> frames;

std::string contents(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

bool worked(bool has_worked) {
    if (!has_worked) std::printf("error: %s\n", error.message);
    return has_worked;
}

void print(const boxes_result &result) {
    for (auto box = result.boxes; box < result.boxes + result.count; box++)
        std::printf("%s %g %g %g %g %g %d;", box->name, box->x1, box->y1, box->x2, box->y2, box->score, box->label);
    std::puts("");
}

void one_by_one(const onnxport_settings &settings) {
    boxes_context *context = boxes_create(&settings, &error);
    boxes_result result;
    for (size_t i = 0; i < frames.size() && worked(context); i++)
        if (worked(boxes_process(context, &frames[i], &result, &error))) print(result);
    boxes_destroy(context);
}

void from_memory() {
    std::string bytes = contents(std::string(for_boxes.folder) + "/model.onnx");
    const onnxport_file whole = {"model.onnx", bytes.data(), bytes.size()};
    for (onnxport_file file : {whole, {"other.onnx", whole.data, whole.size}, {whole.name, whole.data, whole.size / 2}}) {
        one_by_one({nullptr, &file, 1, 1, 0});
    }
}

void in_a_pool() {
    boxes_pool *pool = boxes_pool_create(&for_boxes, 3, &error);
    boxes_result result;
    frames.insert(frames.begin() + 2, onnxport_frame{});
    for (size_t next = 0; next < frames.size() || boxes_pool_pending(pool);) {
        if (next < frames.size() && boxes_pool_pending(pool) < 3) worked(boxes_pool_submit(pool, &frames[next++], &error));
        else if (worked(boxes_pool_collect(pool, &result, &error))) print(result);
    }
    worked(boxes_pool_collect(pool, &result, &error));
    while (worked(boxes_pool_submit(pool, &frames[0], &error))) continue;
    boxes_pool_destroy(pool);  // With frames that still run.
}

// FRAMES has the letterbox of a picture of 1000x300, as hardware would make it.
void already_fitted() {
    onnxport_placement at;
    worked(boxes_place(1000, 300, &at, &error));
    std::printf("%d %d %d %d %d %d %d\n", at.input_width, at.input_height, at.left, at.top, at.width, at.height, at.pad_value);
    frames[0].source_width = 1000;
    frames[0].source_height = 300;
    one_by_one(for_boxes);
}

// The frame, the tensor and the calls of the first release must give the same embedding.
void embedding() {
    const onnxport_frame &frame = frames[0];
    onnxport_tensor tensor = {frame.planes[0], ONNXPORT_UINT8, 4, {1, size_t(frame.height), size_t(frame.width), 3}};
    model_context *context = model_create(&for_embedding, &error);
    model_result result;
    for (bool as_frame : {true, false}) {
        worked(as_frame ? model_process(context, &frame, &result, &error)
                        : model_process_tensors(context, &tensor, 1, &result, &error));
        const onnxport_tensor &values = result.outputs[0].tensor;
        for (size_t i = 0; i < values.shape[1]; i++) std::printf("%.9g ", static_cast<const float *>(values.data)[i]);
        std::puts("");
    }
    model_destroy(context);

    void *rgb = const_cast<void *>(frame.planes[0]);
    Model model;
    Tensor results[RESULT_COUNT], picture = tensor_of(rgb, TYPE_UINT8, SHAPE(1, frame.height, frame.width, 3));
    if (!model_open(&model, for_embedding.folder, RUNTIMES) || !model_run(&model, &picture, results)) puts(model.work.error);
    for (size_t i = 0; i < tensor_count(results[0]); i++) std::printf("%.9g ", tensor_get(results, i));
    model_close(&model);
}

void bad_calls() {
    boxes_context *context = boxes_create(&for_boxes, &error);
    boxes_result result;
    const void *data = frames[0].planes[0];
    auto frame = [&](onnxport_format format, int width, int height, size_t stride, onnxport_color color = ONNXPORT_BT601_FULL) {
        return onnxport_frame_of(format, color, data, width, height, stride);
    };
    std::vector<onnxport_frame> bad = {
        {}, frame(ONNXPORT_NV12, 7, 8, 8), frame(ONNXPORT_I420, 8, 7, 8), frame(ONNXPORT_YUYV, 7, 7, 16),
        frame(ONNXPORT_NV21, 8, 8, 8, ONNXPORT_NOT_YUV), frame(ONNXPORT_RGB, 8, 8, 23), frame(ONNXPORT_GREY, 8, 8, size_t(-8)),
        frame(ONNXPORT_BGR, 0, 8, 24), frame(ONNXPORT_NV12, 8, -8, 8), frame(ONNXPORT_GREY, 32769, 1, 32769),
        onnxport_frame_of(ONNXPORT_NV12, ONNXPORT_BT601_FULL, nullptr, 8, 8, 8)};
    bad.insert(bad.end(), 4, frame(ONNXPORT_I420, 8, 8, 8));
    bad[11].planes[2] = nullptr;
    bad[12].strides[1] = 3;
    bad[13].source_width = 100;
    bad[14].source_width = bad[14].source_height = 100;
    for (const auto &each : bad) worked(boxes_process(context, &each, &result, &error));

    onnxport_tensor tensors[] = {{data, ONNXPORT_UINT8, 9, {}}, {nullptr, ONNXPORT_UINT8, 4, {1, 8, 8, 3}},
                                 {data, ONNXPORT_UINT8, 4, {1, 3, 8, 8}}, {data, ONNXPORT_UINT8, 4, {1, SIZE_MAX, 2, 3}}};
    for (const auto &each : tensors) worked(boxes_process_tensors(context, &each, 1, &result, &error));
    worked(boxes_process_tensors(context, tensors, 2, &result, &error));
    worked(boxes_process(nullptr, &frames[0], &result, &error));
    worked(boxes_process(context, nullptr, &result, &error));
    worked(boxes_process(context, &frames[0], nullptr, &error));
    onnxport_file empty = {"model.onnx", nullptr, 0};
    for (onnxport_settings each : {onnxport_settings{}, {"a", nullptr, 0, -1, 0}, {nullptr, &empty, 1, 0, 0}})
        worked(boxes_create(&each, &error));
    worked(boxes_create(nullptr, &error));
    worked(boxes_pool_create(&for_boxes, 0, &error));
    worked(boxes_pool_create(nullptr, 2, &error));
    worked(boxes_pool_submit(nullptr, &frames[0], &error));
    worked(boxes_pool_collect(nullptr, &result, &error));
    onnxport_placement placement;
    worked(boxes_place(0, 8, &placement, &error));
    worked(boxes_place(8, 8, nullptr, &error));
    boxes_destroy(nullptr);
    boxes_pool_destroy(nullptr);
    if (!boxes_process(context, &bad[0], &result, nullptr)) print(result);
    if (worked(boxes_process(context, &frames[0], &result, &error))) print(result);
    boxes_destroy(context);
}

}  // namespace

int main(int, char **arguments) {
    const std::string scenario = arguments[1], pixels = contents(arguments[4]);
    const int width = std::stoi(arguments[5]), height = std::stoi(arguments[6]);
    for_boxes = onnxport_settings_of(arguments[2]);
    for_embedding = onnxport_settings_of(arguments[3]);
    for_boxes.threads = 1;  // The thread sanitiser cannot follow onnxruntime's own threads.
    for (size_t at = 0; at < pixels.size(); at += size_t(width) * height * 3)
        frames.push_back(onnxport_frame_of(ONNXPORT_RGB, ONNXPORT_NOT_YUV, &pixels[at], width, height, width * 3));
    if (scenario == "one_by_one") one_by_one(for_boxes);
    if (scenario == "from_memory") from_memory();
    if (scenario == "in_a_pool") in_a_pool();
    if (scenario == "already_fitted") already_fitted();
    if (scenario == "embedding") embedding();
    if (scenario == "bad_calls") bad_calls();
}
