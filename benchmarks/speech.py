"""The example speech model: what each reference costs, and what a long recording does."""

from pathlib import Path

import soundfile

from benchmarks.harness import in_turn, measure, onnxport, table

EXAMPLES = Path(__file__).parent.parent / "examples"
MODEL, CLIP = EXAMPLES / "digits.nemo", EXAMPLES / "digits.flac"


def run(folder: Path) -> str:
    export = onnxport("export", MODEL, "--to", "sherpa-onnx", "-o", folder / "out", "--samples", CLIP)
    commands = [[*export[:-2], "--no-verify"], export, [*export, "--verify-with", "nemo"]]
    bare, *verified = in_turn(*commands)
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
    return f"""## Verifying and running a speech model

`examples/digits.nemo`, verified against each reference. With `--no-verify` it takes {bare}.

{references}

One run each. `run` has two processes, and the memory is that of the larger.

{table(["Recording", "`run`"], lengths)}"""


def repeated(path: Path, minutes: int) -> Path:
    audio, rate = soundfile.read(CLIP)
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for _ in range(60 * minutes * rate // len(audio)):
            file.write(audio)
    return path
