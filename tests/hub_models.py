"""Tiny models with random weights, saved as their libraries save them."""

import json
import string

import torch

from onnxport.sources.torchvision_ops import prepare_torchvision

prepare_torchvision()  # For every test that imports these models, since transformers and timm import it.

TEXTS = [
    "The cat sat on the mat.",
    "hi",
    "A dog ran far, far away from us!",
    "ten cats and a dog",
    "So it goes",
    "Why?",
]
WHISPER_TOKENS = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def saved(folder, kind, config, *others):
    torch.manual_seed(0)
    for part in (kind(config).eval(), *others):
        part.save_pretrained(folder)
    return folder


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def resnet(folder, head="ResNetForImageClassification", **processor):
    import transformers

    names = dict(enumerate(["cat", "dog", "bird"]))
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=names)
    saved(folder, getattr(transformers, head), config)
    settings = processor or {"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.875}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def detr(folder):
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _DETR_SIDE.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=6, id2label={0: "cat", 1: "dog"}, init_std=0.3, **sizes
    )
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 40, "longest_edge": 64})
    return saved(folder, transformers.DetrForObjectDetection, config, processor)


_DETR_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}


def bert(folder, head="BertModel", **settings):
    import transformers

    letters = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,!?", "the", "cat", "dog"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    settings = SMALL | {"vocab_size": 2048, "max_position_embeddings": 48, "initializer_range": 0.2} | settings
    return saved(folder, getattr(transformers, head), transformers.BertConfig(**settings), tokenizer)


def sentence_encoder(folder, pooling="mean_tokens"):
    """In the layout of the published models."""
    bert(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    files = {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": 32},
        "config_sentence_transformers.json": {"prompts": {"query": "q "}, "default_prompt_name": "query"},
        "1_Pooling/config.json": {"word_embedding_dimension": SMALL["hidden_size"], **modes},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def wav2vec2(folder):
    import transformers

    folder.mkdir()
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps({token: i for i, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])}))
    convolutions = {"conv_dim": [8, 8], "conv_kernel": [40, 16], "conv_stride": [20, 16]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=8, initializer_range=0.3, **SMALL, **convolutions, **positions)
    processor = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(vocabulary)
    return saved(folder, transformers.Wav2Vec2ForCTC, config, *processor)


def whisper(folder, multilingual=True, mels=80, dtype="float32", tied=True, shard="1GB"):
    """Norms and biases are random too, as their defaults hide mistakes."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    pieces = [*sorted(ByteLevel.alphabet()), "\u0120the"]
    ids = {name: len(pieces) + index for index, name in enumerate(WHISPER_TOKENS.split())}
    vocab = {piece: index for index, piece in enumerate([*pieces, "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocab, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in ids]})
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(mels), tokenizer).save_pretrained(folder)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=mels,
        d_model=32,
        max_target_positions=24,
        encoder_layers=1,
        encoder_attention_heads=1,
        encoder_ffn_dim=48,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_ffn_dim=64,
        **{"tie_word_embeddings": tied, "begin_suppress_tokens": None, **ends},
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.proj_out.weight.data[94:] *= 0.1  # So that it says printable letters.
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    generation = ends | {"is_multilingual": multilingual, "no_timestamps_token_id": ids["notimestamps"]}
    if multilingual:
        generation["lang_to_id"] = {f"<|{code}|>": ids[code] for code in ("en", "de")}
        generation["task_to_id"] = {task: ids[task] for task in ("transcribe", "translate")}
    (folder / "generation_config.json").write_text(json.dumps(generation | {"max_length": 12}))
    return folder


def parakeet(folder, head, biases=True, mels=80, dtype="float32", shard="1GB", **settings):
    """Norms, biases and statistics are random too, as their defaults hide mistakes."""
    import tokenizers
    import transformers

    pieces = ["<unk>", "\u2581", *"abcd", "\u2581a", "ab"]
    words = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    words.decoder = tokenizers.decoders.Metaspace()
    words.add_special_tokens(["<unk>", "<blank>"])
    folder.mkdir()
    words.save(str(folder / "tokenizer.json"))
    transformers.ParakeetFeatureExtractor(feature_size=mels).save_pretrained(folder)
    encoder = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    encoder |= {"attention_bias": biases, "convolution_bias": biases, "scale_input": biases}
    encoder |= {"subsampling_conv_channels": 4, "num_mel_bins": mels}
    blank = {"pad_token_id": 8} if head == "CTC" else {"blank_token_id": 8, "decoder_hidden_size": 12}
    config = getattr(transformers, f"Parakeet{head}Config")(encoder_config=encoder, vocab_size=9, **blank, **settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"ParakeetFor{head}")(config)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.2 * torch.randn_like(tensor)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)
    return folder
