/* Tensors, and the forms in which the steps take their constants. */
#ifndef TENSOR_H
#define TENSOR_H

#include <stdbool.h>
#include <stdint.h>

#include "workspace.h"

#define MAX_RANK 8
#define LONGEST_FRAME_SIDE 32768
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* In the order of onnxport_type. */
typedef enum {
    TYPE_FLOAT32, TYPE_FLOAT16, TYPE_FLOAT64, TYPE_INT8, TYPE_UINT8, TYPE_INT16, TYPE_UINT16, TYPE_INT32, TYPE_INT64,
    TYPE_BOOL
} Type;

/* Dense, with the last axis changing fastest. It does not own its data. A text is a row of uint8, in UTF-8. */
typedef struct {
    void *data;
    Type type;
    int rank;
    size_t shape[MAX_RANK];
    float scale; /* Where it is not 0, a stored q stands for (q - zero_point) * scale. */
    int32_t zero_point;
} Tensor;

typedef struct { size_t height, width; } Size;
typedef struct { size_t count; const double *at; } Numbers;
typedef struct { size_t count; const Numbers *at; } Table;
typedef struct { size_t count; const Tensor *at; } Tensors;
typedef struct { size_t count; const char *const *at; } Texts;
/* The model as a function, for the steps that run it several times. */
typedef struct { Tensor (*run)(void *model, Tensor input); void *model; } Infer;
/* A runtime's own buffer for a picture: `count` rows, `stride` bytes apart. */
typedef struct { void *data; size_t stride, count; } InputRows;

#define LIST(Kind, Item, ...) ((Kind){sizeof((Item[]){__VA_ARGS__}) / sizeof(Item), (Item[]){__VA_ARGS__}})
#define NUMBERS(...) LIST(Numbers, double, __VA_ARGS__)
#define TABLE(...) LIST(Table, Numbers, __VA_ARGS__)
#define TENSORS(...) LIST(Tensors, Tensor, __VA_ARGS__)
#define TEXTS(...) LIST(Texts, const char *, __VA_ARGS__)
#define RESULTS(...) ((Tensor *[]){__VA_ARGS__})
#ifdef __cplusplus /* It has no compound literals. */
extern "C++" template <typename... Sizes> struct ShapeList {
    size_t at[sizeof...(Sizes)];
    const size_t *data() const { return at; }
};
extern "C++" template <typename... Sizes> ShapeList<Sizes...> shape_list(Sizes... sizes) {
    return {{static_cast<size_t>(sizes)...}};
}
#define SHAPE(...) static_cast<int>(sizeof shape_list(__VA_ARGS__) / sizeof(size_t)), shape_list(__VA_ARGS__).data()
#else
#define SHAPE(...) (int)COUNT(((size_t[]){__VA_ARGS__})), (size_t[]){__VA_ARGS__}
#endif

size_t type_size(Type type);
size_t tensor_count(Tensor tensor);
size_t tensor_bytes(Tensor tensor);

/* For data that is there already: tensor_of(pixels, TYPE_UINT8, SHAPE(1, height, width, 3)). */
Tensor tensor_of(void *data, Type type, int rank, const size_t *shape);
/* Its values are not set. */
Tensor tensor_new(Workspace *work, Type type, int rank, const size_t *shape);
/* The same values in another type, dequantised. It is the tensor itself if that needs no change. */
Tensor tensor_as(Workspace *work, Tensor tensor, Type type);

/* For any type, and so slower than a pointer. An integer type cuts off the fraction, and stops at its limits. */
double tensor_get(const Tensor *tensor, size_t index);
void tensor_set(Tensor *tensor, size_t index, double value);

/* A tensor seen as [outer, length, inner], where `length` is that of one axis. */
typedef struct { int axis; size_t outer, length, inner; } Along;
Along tensor_along(Workspace *work, Tensor tensor, int axis);

#endif
