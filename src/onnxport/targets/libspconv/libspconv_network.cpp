// The sparse backbone in NVIDIA's libspconv. Its interface is C++, so this one file is too.
#include <cuda_runtime.h>

#include <cstdio>
#include <exception>
#include <memory>

#include "onnx-parser.hpp"
#include "spconv/engine.hpp"

#include "model.h"

namespace {

struct Network {
    std::shared_ptr<spconv::Engine> *engine;
    cudaStream_t stream;
    void *features, *coords;  // In the GPU's memory, with room for MAX_VOXELS.
};

// work_fail must not jump over a C++ destructor. So no such object is alive in a function that calls it.
void check(Workspace *work, const char *function, cudaError_t code) {
    if (code != cudaSuccess) work_fail(work, "%s failed. CUDA says:\n  %s", function, cudaGetErrorString(code));
}

#define CALL(function, ...) check(work, #function, function(__VA_ARGS__))

template <typename Task>
void in_libspconv(Workspace *work, Task task) {
    char cause[400];
    try {
        return task();
    } catch (const std::exception &error) {
        std::snprintf(cause, sizeof cause, "%s", error.what());
    }
    work_fail(work, "libspconv cannot load or run the model. It says:\n  %s", cause);
}

void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = static_cast<Network *>(state);
    if (!stage_setup(work, stage)->settings.folder)
        work_fail(work, "libspconv cannot load a model from memory. Name the folder of the bundle.");
    CALL(cudaStreamCreate, &network->stream);
    CALL(cudaMalloc, &network->features, size_t{MAX_VOXELS} * CHANNELS * type_size(TYPE_FLOAT16));
    CALL(cudaMalloc, &network->coords, size_t{MAX_VOXELS} * 4 * type_size(TYPE_INT32));
    in_libspconv(work, [&] {
        auto precision = INT8_ENGINE ? spconv::Precision::Int8 : spconv::Precision::Float16;
        network->engine = new std::shared_ptr<spconv::Engine>(spconv::load_engine_from_onnx(path, precision));
    });
    if (!*network->engine) work_fail(work, "libspconv cannot load %s. The lines above hold its cause.", path);
    if ((*network->engine)->num_output() != stage->output_count)
        work_fail(work, "%s is not the model that this program was written for. Run `onnxport code` again.", path);
}

void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = static_cast<Network *>(state);
    spconv::Engine &engine = **network->engine;
    Tensor features = tensor_as(work, inputs[0], TYPE_FLOAT16), coords = tensor_as(work, inputs[1], TYPE_INT32);
    size_t count = features.shape[0];
    if (!count) work_fail(work, "No point of the cloud lies in the model's range. Check its columns and its units.");
    REQUIRE(work, count <= MAX_VOXELS && tensor_count(features) == count * CHANNELS && tensor_count(coords) == count * 4);
    CALL(cudaMemcpyAsync, network->features, features.data, tensor_bytes(features), cudaMemcpyHostToDevice, network->stream);
    CALL(cudaMemcpyAsync, network->coords, coords.data, tensor_bytes(coords), cudaMemcpyHostToDevice, network->stream);
    in_libspconv(work, [&] {
        int64_t rows = static_cast<int64_t>(count);
        engine.input(0)->features().reference(network->features, {rows, CHANNELS}, spconv::DataType::Float16);
        engine.input(0)->indices().reference(network->coords, {rows, 4}, spconv::DataType::Int32);
        engine.input(0)->set_grid_size({GRID_0, GRID_1, GRID_2});
        engine.forward(network->stream);
    });
    for (unsigned i = 0; i < stage->output_count; i++) {
        const spconv::Tensor &map = engine.output(i)->features();
        outputs[i] = tensor_for(work, &stage->outputs[i], TYPE_FLOAT16);
        REQUIRE(work, map.dtype() == spconv::DataType::Float16 && map.numel == tensor_count(outputs[i]));
        CALL(cudaMemcpyAsync, outputs[i].data, map.ptr(), tensor_bytes(outputs[i]), cudaMemcpyDeviceToHost, network->stream);
    }
    CALL(cudaStreamSynchronize, network->stream);
}

void close_network(void *state) {
    Network *network = static_cast<Network *>(state);
    delete network->engine;
    cudaFree(network->features);
    cudaFree(network->coords);
    if (network->stream) cudaStreamDestroy(network->stream);
}

}  // namespace

extern "C" const Runtime libspconv_network = {sizeof(Network), open_network, run_network, close_network};
