// Uses an application's gallery as a product does. Arguments: the bundle, and a file for the gallery.
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "door.h"

static onnxport_error error;

static void show(const door_gallery *gallery, const std::vector<float> &embedding, float threshold = 0.9f) {
    door_match match;
    if (!door_gallery_match(gallery, embedding.data(), threshold, &match, &error)) std::puts(error.message);
    else std::printf("%s %.2f\n", match.name ? match.name : "unknown", match.similarity);
}

int main(int, char **arguments) {
    onnxport_settings settings = onnxport_settings_of(arguments[1]);
    std::vector<float> ada(door_embedding_size()), bob(ada), nothing(ada);
    ada[0] = 3;
    bob[1] = 0.5f;
    door_gallery *gallery = door_gallery_create(&settings, &error);
    show(gallery, ada);
    for (int i = 0; i < 20; i++) door_gallery_enrol(gallery, i % 2 ? "Ada" : "Bob", (i % 2 ? ada : bob).data(), &error);
    if (!door_gallery_enrol(gallery, "Nobody", nothing.data(), &error)) std::puts(error.message);
    if (!door_gallery_enrol(gallery, std::string(128, 'x').c_str(), ada.data(), &error)) std::puts(error.message);
    show(gallery, ada, 0);
    show(gallery, ada);
    door_match match;
    door_gallery_match(gallery, bob.data(), door_match_threshold(), &match, &error);
    std::printf("removed %zu\n", door_gallery_remove(gallery, match.name));
    if (!door_gallery_save(gallery, "/no/such/folder", &error)) std::puts(error.message);
    if (!door_gallery_save(gallery, arguments[2], &error)) return EXIT_FAILURE;
    door_gallery_destroy(gallery);

    gallery = door_gallery_load(&settings, arguments[2], &error);
    show(gallery, ada);
    show(gallery, bob);
    door_gallery_destroy(gallery);
}
