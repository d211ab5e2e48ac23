"""The example speech model: what each reference costs, and what a long recording does."""

from pathlib import Path

import soundfile

from benchmarks.harness import RUNS, measure, onnxport, table

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL, CLIP = EXAMPLES / "digits.nemo", EXAMPLES / "digits.flac"


def run(folder: Path) -> str:
    export = onnxport("export", MODEL, "--to", "sherpa-onnx", "-o", folder / "out", "--samples", CLIP)
    commands = [[*export[:-2], "--no-verify"], export, [*export, "--verify-with", "nemo"]]
    rounds = [[measure(command, runs=1) for command in commands] for _ in range(RUNS)]  # In turn, under the same load.
    bare, *verified = (sorted(each, key=lambda cost: cost.seconds)[RUNS // 2] for each in zip(*rounds, strict=True))
    costs = dict(zip(("NumPy", "NeMo"), verified, strict=True))
    references = table(
        ["Reference", "Export", "Time, against NeMo", "Time beyond `--no-verify`, against NeMo"],
        [
            [
                name,
                cost,
                f"{cost.seconds / costs['NeMo'].seconds:.2f}",
                f"{(cost.seconds - bare.seconds) / (costs['NeMo'].seconds - bare.seconds):.2f}",
            ]
            for name, cost in costs.items()
        ],
    )
    lengths = [
        [f"{minutes} min", measure(onnxport("run", folder / "out", repeated(folder / "long.wav", minutes)), runs=1)]
        for minutes in (1, 10, 60)
    ]
    return (
        "## Verifying and running a speech model\n\n"
        f"The speech export of `make demo`, which takes {bare} with `--no-verify`.\n\n{references}\n\n"
        "`run` on a long recording, once each. The memory is that of the larger of two processes: onnxport's, and the "
        f"one that holds sherpa-onnx.\n\n{table(['Recording', '`run`'], lengths)}"
    )


def repeated(path: Path, minutes: int) -> Path:
    audio, rate = soundfile.read(CLIP)
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for _ in range(60 * minutes * rate // len(audio)):
            file.write(audio)
    return path
