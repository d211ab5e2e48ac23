// Finds faces and objects in the NV12 frames of a file: two_models FACE_BUNDLE YOLO_BUNDLE FILE WIDTH HEIGHT STRIDE
#include <cstdio>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "face.h"
#include "yolo.h"

template <typename Result> void print(int frame, const char *model, const Result &result) {
    for (auto b = result.boxes; b < result.boxes + result.count; b++)
        std::printf("%d %s %g %g %g %g %g %d\n", frame, model, b->x1, b->y1, b->x2, b->y2, b->score, b->label);
}

int main(int count, char **arguments) {
    if (count != 7) return 2;
    const int width = std::stoi(arguments[4]), height = std::stoi(arguments[5]), stride = std::stoi(arguments[6]);
    std::vector<char> bytes(static_cast<size_t>(stride) * height * 3 / 2);
    onnxport_error error;
    auto fail = [&] { return std::fprintf(stderr, "%s\n", error.message), 1; };
    onnxport_settings for_faces = onnxport_settings_of(arguments[1]), for_objects = onnxport_settings_of(arguments[2]);
    for_faces.threads = 1;  // The other cores are for the pool.
    std::shared_ptr<face_context> faces(face_create(&for_faces, &error), face_destroy);
    if (!faces) return fail();
    std::shared_ptr<yolo_pool> yolo(yolo_pool_create(&for_objects, 2, &error), yolo_pool_destroy);
    if (!yolo) return fail();

    std::ifstream camera(arguments[3], std::ios::binary);
    for (int number = 0; camera.read(bytes.data(), bytes.size()); number++) {
        auto frame = onnxport_frame_of(ONNXPORT_NV12, ONNXPORT_BT709_LIMITED, bytes.data(), width, height, stride);
        face_result found_faces;
        yolo_result found_objects;
        // The pool's thread finds the objects while this one finds the faces.
        if (!yolo_pool_submit(yolo.get(), &frame, &error) || !face_process(faces.get(), &frame, &found_faces, &error) ||
            !yolo_pool_collect(yolo.get(), &found_objects, &error)) return fail();
        print(number, "face", found_faces);
        print(number, "yolo", found_objects);
    }
}
