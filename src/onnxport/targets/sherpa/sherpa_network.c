/* The bundle in sherpa-onnx, with greedy decoding. bundle.h says which kind of model it is. */
#include <sherpa-onnx/c-api/c-api.h>
#include <string.h>

#include "files.h"
#include "model.h"
#include "steps/speech.h"

#if STREAMING
typedef SherpaOnnxOnlineRecognizer Recognizer;
typedef SherpaOnnxOnlineRecognizerConfig Config;
#else
typedef SherpaOnnxOfflineRecognizer Recognizer;
typedef SherpaOnnxOfflineRecognizerConfig Config;
#endif

typedef struct { const Recognizer *recognizer; Workspace *work; } Network;

/* sherpa-onnx ends the process over some missing files, so look first. */
static const char *beside(Workspace *work, const char *main_file, const char *name) {
    const char *path = path_of(work, "%.*s/%s", (int)(strrchr(main_file, '/') - main_file), main_file, name);
    if (!file_exists(path)) work_fail(work, "%s does not exist. Name the folder of the bundle.", path);
    return path;
}

static void open_network(Workspace *work, void *state, const Stage *stage, const char *path) {
    Network *network = state;
    Config config;
    onnxport_settings settings = stage_setup(work, stage)->settings;
    if (!settings.folder) work_fail(work, "sherpa-onnx cannot load a model from memory. Name the folder of the bundle.");
    memset(&config, 0, sizeof config);
    config.feat_config.sample_rate = RATE;
    config.model_config.num_threads = settings.threads ? settings.threads : 1;
    config.model_config.tokens = beside(work, path, TOKENS);
#if defined(LANGUAGE)
    config.model_config.whisper.encoder = beside(work, path, ENCODER);
    config.model_config.whisper.decoder = beside(work, path, DECODER);
    config.model_config.whisper.language = LANGUAGE;
    config.model_config.whisper.task = TASK;
#elif defined(JOINER)
    config.feat_config.feature_dim = FEATURE_DIM;
    config.model_config.transducer.encoder = beside(work, path, ENCODER);
    config.model_config.transducer.decoder = beside(work, path, DECODER);
    config.model_config.transducer.joiner = beside(work, path, JOINER);
    config.model_config.model_type = MODEL_TYPE;
#else
    config.feat_config.feature_dim = FEATURE_DIM;
    config.model_config.nemo_ctc.model = beside(work, path, MODEL);
#endif
#if STREAMING
    network->recognizer = SherpaOnnxCreateOnlineRecognizer(&config);
#else
    network->recognizer = SherpaOnnxCreateOfflineRecognizer(&config);
#endif
    if (!network->recognizer) work_fail(work, "sherpa-onnx cannot load %s. The lines above hold its cause.", path);
}

static Tensor trimmed(Workspace *work, const char *text) {
    text += strspn(text, " \n");
    size_t length = strlen(text);
    while (length && strchr(" \n", text[length - 1])) length--;
    return tensor_of(memcpy(work_take(work, length, 1), text, length), TYPE_UINT8, SHAPE(length));
}

/* Of the audio with `before` zeros in front, and filled with zeros up to `total`. */
static Tensor decode(const Network *network, Tensor audio, size_t before, size_t total, int *tokens) {
    float *padded = work_take_zeros(network->work, total, sizeof *padded);
    memcpy(padded + before, audio.data, tensor_bytes(audio));
#if STREAMING
    const SherpaOnnxOnlineStream *stream = SherpaOnnxCreateOnlineStream(network->recognizer);
    if (!stream) work_fail(network->work, "sherpa-onnx cannot start a stream.");
    /* With a microphone, keep the stream: give it each block as it comes, and run the loop below after each. */
    SherpaOnnxOnlineStreamAcceptWaveform(stream, RATE, padded, (int32_t)total);
    SherpaOnnxOnlineStreamInputFinished(stream);
    while (SherpaOnnxIsOnlineStreamReady(network->recognizer, stream))
        SherpaOnnxDecodeOnlineStream(network->recognizer, stream);
    const SherpaOnnxOnlineRecognizerResult *result = SherpaOnnxGetOnlineStreamResult(network->recognizer, stream);
    void (*release)(const SherpaOnnxOnlineRecognizerResult *) = SherpaOnnxDestroyOnlineRecognizerResult;
    SherpaOnnxDestroyOnlineStream(stream);
#else
    const SherpaOnnxOfflineStream *stream = SherpaOnnxCreateOfflineStream(network->recognizer);
    if (!stream) work_fail(network->work, "sherpa-onnx cannot start a stream.");
    SherpaOnnxAcceptWaveformOffline(stream, RATE, padded, (int32_t)total);
    SherpaOnnxDecodeOfflineStream(network->recognizer, stream);
    const SherpaOnnxOfflineRecognizerResult *result = SherpaOnnxGetOfflineStreamResult(stream);
    void (*release)(const SherpaOnnxOfflineRecognizerResult *) = SherpaOnnxDestroyOfflineRecognizerResult;
    SherpaOnnxDestroyOfflineStream(stream);
#endif
    if (!result) work_fail(network->work, "sherpa-onnx gave no result. The lines above hold its cause.");
    Tensor text = trimmed(network->work, result->text);
    *tokens = result->count;
    release(result);
    return text;
}

#if defined(LANGUAGE)
/* Whether the text is only a label such as [MUSIC], which Whisper writes where it finds no words. */
static bool is_a_sound(Tensor text) {
    const char *letters = text.data;
    size_t length = tensor_count(text);
    if (length < 2 || !strchr("[(*", letters[0])) return false;
    char closing = letters[0] == '[' ? ']' : letters[0] == '(' ? ')' : '*';
    return memchr(letters + 1, closing, length - 1) == letters + length - 1;
}
#endif

static Tensor transcribe(void *state, Tensor audio) {
    const Network *network = state;
    size_t count = audio.shape[0];
    int tokens;
#if defined(LANGUAGE)
    /* Whisper was trained on padded audio. Where sherpa-onnx runs out of tokens, each half gets as many again. */
    Tensor text = decode(network, audio, 0, LONGEST_SECONDS * RATE, &tokens);
    if (tokens < MOST_TOKENS || count < SHORTEST_TO_HALVE)
        return is_a_sound(text) ? tensor_of(text.data, TYPE_UINT8, SHAPE(0)) : text;
    size_t cut = quietest_place(network->work, audio.data, RATE, count / 3, 2 * count / 3);
    text = transcribe(state, tensor_of(audio.data, TYPE_FLOAT32, SHAPE(cut)));
    audio = tensor_of((float *)audio.data + cut, TYPE_FLOAT32, SHAPE(count - cut));
    return join_texts(network->work, text, transcribe(state, audio));
#else
    /* A streaming model does not hear the ends of a recording without this silence. */
    return decode(network, audio, BEFORE, BEFORE + count + AFTER, &tokens);
#endif
}

static void run_network(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    Network *network = state;
    Tensor audio = tensor_as(work, inputs[0], TYPE_FLOAT32);
    (void)stage;
    REQUIRE(work, audio.rank == 1);
    network->work = work;
#if defined(LANGUAGE)
    outputs[0] = step_transcribe_in_pieces(work, audio, (Infer){transcribe, network}, RATE);
#else
    outputs[0] = transcribe(network, audio);
#endif
}

static void close_network(void *state) {
    const Network *network = state;
#if STREAMING
    if (network->recognizer) SherpaOnnxDestroyOnlineRecognizer(network->recognizer);
#else
    if (network->recognizer) SherpaOnnxDestroyOfflineRecognizer(network->recognizer);
#endif
}

const Runtime sherpa_network = {sizeof(Network), open_network, run_network, close_network};
