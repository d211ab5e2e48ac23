/* The public header. With `onnxport code --prefix`, this file also gives each external symbol that prefix. */
#include "include/model.h"
