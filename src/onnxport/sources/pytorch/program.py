"""Reading a .pt2 file without running anything that it holds.

torch.export.load unpickles parts of the archive, loads its shared libraries, evaluates its size expressions and
guards, calls any function that a node names and pastes names into generated Python. So the archive is read here,
and torch's deserialiser only gets a graph in which every string has been checked or replaced.
"""

import ast
import json
import math
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint.read import MAX_EXPANSION

_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims)\.(?!from_file\.|save\.|_print\.|warn\.)\w+\.(?!__)\w+"
    r"|torch\.ops\.higher_order\.(cond|while_loop|scan|map_impl|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|[lr]shift)"
    r"|torch\.(sym_(not|int|float|ite|max|min|sqrt)|_sym_sqrt)|math\.(trunc|floor|ceil)"
)
_SIZE_FUNCTIONS = re.compile(
    r"Symbol|Integer|Rational|Float|Add|Mul|Pow|Max|Min|Abs|Mod|PythonMod|And|Or|Not|Equality|Unequality|floor|ceiling"
    r"|(Strict)?(Less|Greater)Than|(Floor|Clean|Ceil|IntTrue|FloatTrue)Div|(Ceil|Floor|Trunc|Round)ToInt|ToFloat"
    r"|TruncToFloat|FloatPow|PowByNatural|true|false"
)
_SIZE_SYNTAX = (ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.USub)
_ONLY_EVER_QUOTED = ("as_string", "as_strings", "stack_trace")


class _Unsafe(Exception):
    """What the archive holds that only running its code could load."""


def read_program(path: Path) -> Any:
    """Return the ExportedProgram in a .pt2 file. Raises if loading it would run code."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            if sum(entry.file_size for entry in entries.values()) > MAX_EXPANSION * path.stat().st_size:
                raise ValueError(f"it expands to more than {MAX_EXPANSION} times its size")
            if not {"models/model.json", "data/weights/model_weights_config.json"} <= entries.keys():
                raise _Unsafe("a compiled model, or the pickled weights of an older torch")
            return _deserialize(lambda name: archive.read(entries[name]))
    except _Unsafe as error:
        raise OnnxportError(
            f"{path} holds {error}, and onnxport runs no code from a model file.",
            "Save it again with this torch. If you trust it, export a factory that returns torch.export.load(path).",
        ) from None
    except Exception as error:  # torch's deserialiser raises every kind.
        cause = str(error).strip().partition("\n")[0][:200]
        raise OnnxportError(
            f"{path} is not a complete .pt2 file for torch {torch.__version__}: {type(error).__name__}: {cause}.",
            "Download it again, or save it again with torch.export.save.",
        ) from None


def _deserialize(read: Callable[[str], bytes]) -> Any:
    program = json.loads(read("models/model.json"))
    module = program["graph_module"]
    output_keys = _output_keys(module["module_call_graph"][0]["signature"]["out_spec"])
    module["module_call_graph"], module["treespec_namedtuple_fields"] = [], {}
    program |= {"guards_code": [], "torch_version": ""}
    program = _checked(program, "")
    program["graph_module"]["module_call_graph"] = [_flat_call(module["signature"], output_keys)]
    return serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, program),
        _tensors(read, "weights"),
        _tensors(read, "constants"),
        None,
    )


def _checked(value: Any, key: str) -> Any:
    """Copy a part of the program's JSON, which is under `key`. Raises `_Unsafe` for a string that could run as code."""
    if key == "metadata":
        return {name: text for name, text in value.items() if name == "stack_trace"}
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if key == "range_constraints":  # Its keys are printed sizes, such as `2*s0 + 1`, which are only looked up.
        return {size: _checked(limits, "") for size, limits in value.items()}
    if key == "constant_input":  # torch can paste this string into a guard.
        _checked(value["value"].get("as_string"), "")
    if isinstance(value, dict):
        by_tensor = key.endswith("_values")  # There a key is a tensor's name, which may well be "metadata".
        return {_checked(name, ""): _checked(part, "" if by_tensor else name) for name, part in value.items()}
    if isinstance(value, list):
        return [_checked(part, key) for part in value]
    if isinstance(value, str) and key not in _ONLY_EVER_QUOTED and not _is_harmless(value, key):
        raise _Unsafe(f"the {'operator' if key == 'target' else 'text'} {value[:80]!r}")
    return value


def _is_harmless(text: str, key: str) -> bool:
    if key in ("target", "as_operator"):
        return bool(_OPERATOR.fullmatch(text))
    if key == "expr_str":
        return all(map(_is_size_syntax, ast.walk(ast.parse(text, mode="eval"))))
    return bool(re.fullmatch(r"\w*" if key in ("name", "as_name") else r"(?!.*__\.)[\w.-]*", text))


def _is_size_syntax(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(_SIZE_FUNCTIONS.fullmatch(node.id))
    if isinstance(node, ast.Constant):  # sympy evaluates strings too.
        return not isinstance(node.value, str) or bool(re.fullmatch(r"[a-z]{1,3}\d+|[-+\d.e]+", node.value))
    return isinstance(node, _SIZE_SYNTAX)


def _output_keys(structure: str) -> list[str]:
    """The keys of a returned dict, as names for the outputs."""
    root = json.loads(structure)[1]
    keys = json.loads(root["context"]) if root["type"] in ("builtins.dict", "collections.OrderedDict") else []
    return [key for key in keys if isinstance(key, str) and key.isidentifier()]


def _flat_call(signature: dict[str, Any], output_keys: list[str]) -> dict[str, Any]:
    """Describe a call with positional arguments and plain results. The stored structure can name modules to import."""
    inputs = [0 for spec in signature["input_specs"] if spec.keys() & {"user_input", "constant_input"}]
    outputs = [0 for spec in signature["output_specs"] if "user_output" in spec]
    results = dict.fromkeys(output_keys, 0) if len(output_keys) == len(outputs) else tuple(outputs)
    trees: dict[str, Any] = {"in_spec": (tuple(inputs), {}), "out_spec": results}
    specs = {name: pytree.treespec_dumps(pytree.tree_structure(tree)) for name, tree in trees.items()}
    return {"fqn": "", "signature": {"inputs": [], "outputs": [], "forward_arg_names": None, **specs}}


def _tensors(read: Callable[[str], bytes], folder: str) -> dict[str, Any]:
    tensors = {}
    contents: dict[str, bytearray] = {}
    for name, entry in json.loads(read(f"data/{folder}/model_{folder}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise _Unsafe(f"the pickled object {name[:80]!r}")
        meta, file = entry["tensor_meta"], entry["path_name"]
        dtype = serialize.deserialize_scalar_type(meta["dtype"])
        sizes, strides = ([size["as_int"] for size in meta[part]] for part in ("sizes", "strides"))
        if file not in contents:
            contents[file] = bytearray(read(f"data/{folder}/{file}"))
        flat = torch.frombuffer(contents[file], dtype=dtype) if math.prod(sizes) else torch.empty(0, dtype=dtype)
        tensor = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        tensors[_checked(name, "")] = torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor
    return tensors
