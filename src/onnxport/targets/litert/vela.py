"""Compiling an int8 .tflite for an Ethos-U with Arm's Vela. Vela runs nothing, and only estimates."""

import csv
import re
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

from pydantic import BaseModel

from onnxport.core.job import Job
from onnxport.core.messages import log
from onnxport.core.records import Cost, Finding, LayerCost
from onnxport.errors import OnnxportError, did_you_mean
from onnxport.targets.litert.options import LitertOptions
from onnxport.targets.shared.vendor import Vendor

PACKAGE = "ethos-u-vela"
_SETTINGS = ("config", "system-config", "memory-mode", "arena-cache-size", "optimise")
_MEMORIES = ("sram", "dram", "on_chip_flash", "off_chip_flash")
_HEAVIEST = 3
_KIB = 1024


class EthosU(BaseModel):
    """What Vela compiled for. Its file has no way to run on a PC."""

    file: str
    system_config: str
    memory_mode: str
    memory: dict[str, int]
    """The bytes that it needs of each kind of memory."""
    on_the_cpu: list[Finding]


@dataclass(frozen=True)
class Compiled:
    record: EthosU
    cost: Cost


def require_chip(chip: str) -> None:
    """A file is compiled for one size of NPU, and runs on no other."""
    known = LitertOptions.chips
    if sizes := [each for each in known if each.startswith(f"{chip}-")]:
        raise OnnxportError(
            f"--chip {chip} lacks the size of the NPU, which your data sheet gives as MACs per cycle.",
            f"Choose from: {', '.join(sizes)}",
        )
    if chip not in known:
        raise OnnxportError(
            f"--chip {chip}: for LiteRT, a chip is one of Arm's Ethos-U NPUs. Other devices need no --chip. "
            "For a Coral, export with --precision int8 --io-type uint8, and give the file to edgetpu_compiler.",
            did_you_mean(chip, known, f"Name one of: {', '.join(known)}"),
        )


def vela_arguments(settings: Mapping[str, str]) -> list[str]:
    """Return --toolkit-option as Vela's own options."""
    arguments = []
    for key, value in settings.items():
        name = key.lower().replace("_", "-")
        if name not in _SETTINGS:
            hint = did_you_mean(name, _SETTINGS, f"Its settings are: {', '.join(_SETTINGS)}")
            raise OnnxportError(f"--toolkit-option {key}: Vela has no such setting here.", hint)
        if name == "config" and not Path(value).is_file():
            raise OnnxportError(f"--toolkit-option {key}: {value} does not exist.", "Name your board's .ini for Vela.")
        arguments.append(f"--{name}={Path(value).absolute() if name == 'config' else value}")
    return arguments


def _cause(text: str, log: str) -> str:
    """Vela prints its error, and ends with a number. Our worker's own traceback comes last."""
    errors = re.findall(r"^.*[Ee]rror: (.*?)'?$", log.rpartition("Traceback")[0], re.MULTILINE)
    return errors[-1] if errors else text


_VELA = Vendor("Vela", "vela.log", _cause)


def compile_with_vela(path: Path, options: LitertOptions, job: Job) -> Compiled:
    """Write `NAME_vela.tflite` beside `path`."""
    from onnxport.targets.litert.flatbuffer import read_contents  # It needs the extra.

    log.info("Compiling with Vela")
    folder, compiled = Path(mkdtemp(dir=job.scratch)).absolute(), path.with_stem(f"{path.stem}_vela")
    arguments = [f"--accelerator-config={options.chip}", f"--output-dir={folder}", "--verbose-performance"]
    with _VELA.start(Path(__file__).with_name("vela_script.py"), job) as call:
        arguments += [*vela_arguments(options.toolkit_option), str(shutil.copy(path, folder / "model.tflite"))]
        printed = call("compile_file", f"compile for the {options.chip}", arguments=arguments)
    (folder / "model_vela.tflite").rename(compiled)
    (summary,) = _rows(next(folder.glob("model_summary_*.csv")))
    memory = {name: round(float(summary[f"{name}_memory_used"]) * _KIB) for name in _MEMORIES}
    contents = read_contents(compiled)
    reasons = dict(re.findall(r"ofm: '([^;\n]*).*'\nReason: (.*)", printed))
    record = EthosU(
        file=compiled.name,
        system_config=summary["system_config"],
        memory_mode=summary["memory_mode"],
        memory={name: size for name, size in memory.items() if size},
        on_the_cpu=[_on_the_cpu(code, node, reasons.get(node)) for code, node in contents.built_in_operators],
    )
    cycles, hertz = int(float(summary["cycles_total"])), float(summary["core_clock"])
    cost = Cost(
        basis=f"Vela's estimates for the system {record.system_config}, in the memory mode {record.memory_mode}. They "
        f"leave out the operators on the CPU. {compiled.name} did not run: that needs an Ethos-U.",
        file_size=compiled.stat().st_size,
        weight_memory=contents.constant_bytes,
        working_memory=sum(memory.values()) - contents.npu_constant_bytes,
        macs=int(float(summary["nn_macs"])),
        cycles=cycles,
        clock_mhz=round(hertz / 1e6),
        estimated_ms=1000 * cycles / hertz,
        heaviest_layers=_heaviest_layers(folder / "model_per-layer.csv"),
        cpu_operators=dict(Counter(code for code, _ in contents.built_in_operators).most_common()),
    )
    return Compiled(record, cost)


def _rows(path: Path) -> list[dict[str, str]]:
    """Vela does not quote a comma in a tensor's name, which is the last column."""
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def _heaviest_layers(path: Path) -> list[LayerCost]:
    cycles: Counter[tuple[str, str]] = Counter()
    for row in _rows(path) if path.exists() else ():
        cycles[row["Name"].partition(";")[0], row["Original Operator"]] += int(float(row["Op Cycles"]))
    return [LayerCost(name=name, operator=kind, cycles=count) for (name, kind), count in cycles.most_common(_HEAVIEST)]


def _on_the_cpu(code: str, node: str, reason: str | None) -> Finding:
    return Finding(
        node=node or None,
        operator=code,
        problem="Vela leaves it to the CPU, which is much slower." + (f' It says: "{reason}".' if reason else ""),
        remedy="Replace it in the model, or end the graph before it with --outputs.",
    )
