/* Known people or things, each with one or more embeddings. Calls that only read a gallery may run at the same time. */
typedef struct model_gallery model_gallery;

/* `name` is NULL if the embedding is unknown, and is valid until the gallery changes. `similarity` is the cosine with the
   nearest entry, or -1 in an empty gallery. */
typedef struct { const char *name; float similarity; } model_match;

/* The number of values in an embedding. */
size_t model_embedding_size(void);
/* The embedding of one of the result's regions, or NULL if there is no such region. */
const float *model_embedding(const model_result *result, size_t region);
/* The least cosine that gets a name, as measured for this build. It is 0 if the build had too few labels for that. */
float model_match_threshold(void);

/* An empty gallery. It fails unless `settings` lead to the very files that this library was generated for. */
model_gallery *model_gallery_create(const onnxport_settings *settings, onnxport_error *error);
/* The same, with the entries of a saved gallery. It fails if another build made that. */
model_gallery *model_gallery_load(const onnxport_settings *settings, const char *path, onnxport_error *error);
/* Replaces the file in one step, so that a failure leaves the earlier one whole. Only its owner can read it. */
bool model_gallery_save(const model_gallery *gallery, const char *path, onnxport_error *error);
/* Adds one embedding. A name has 1 to 127 bytes, and can be enrolled several times. */
bool model_gallery_enrol(model_gallery *gallery, const char *name, const float *embedding, onnxport_error *error);
/* Removes every embedding of this name, and returns how many there were. */
size_t model_gallery_remove(model_gallery *gallery, const char *name);
/* `threshold` is above 0, and usually model_match_threshold(). */
bool model_gallery_match(const model_gallery *gallery, const float *embedding, float threshold, model_match *match,
                         onnxport_error *error);
void model_gallery_destroy(model_gallery *gallery);
