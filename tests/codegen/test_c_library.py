"""The generated C as a library in a C++ application, built with CMake and run against the real onnxruntime."""

import re
import subprocess

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxport
from detectors import COLOURS, HEIGHT, WIDTH, square_detector, squares
from onnxport.codegen.c.library import PROGRAM
from onnxport.codegen.c.symbols import PUBLIC_HEADER, with_prefix
from onnxport.codegen.languages import generate_code
from onnxport.formats.bundle import read_manifest
from onnxport.processing.image import letterbox, letterbox_placement
from onnxport.routes import find_target
from programs import DRIVERS, STRICT, cmake_application, make_with_driver, new_program, run_c, with_onnxruntime
from support import EXAMPLE, ROOT, cli
from tests.codegen.frames import as_nv12, build_driver, to_rgb

PICTURES = [np.asarray(Image.fromarray(squares(seed)[0]).resize((201, 133))) for seed in range(5)]
RELEASED = ROOT / "tests/public/f870309/bundles"


def build_options(flags):
    options = [f"CMAKE_C_FLAGS=-Wall -Wextra {flags}", f"CMAKE_CXX_FLAGS={flags}", with_onnxruntime()]
    # conda-forge's onnxruntime needs the newer libstdc++ that lies beside it.
    libraries = f"{with_onnxruntime().partition('=')[2]}/lib"
    options.append(f"CMAKE_EXE_LINKER_FLAGS=-Wl,-rpath,{libraries}")
    return [f"-D{option}" for option in options]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "classes.txt").write_text("\n".join(COLOURS))
    options = {"to": "onnx", "verify": False}
    detector = square_detector(folder / "m.onnx")
    boxes = onnxport.export(detector, out=folder / "a", task="detection", classes=folder / "classes.txt", **options)
    return boxes.path, onnxport.export(EXAMPLE, out=folder / "b", mean=127.5, std=128, **options).path


def build_application(bundles, folder, flags):
    libraries = {"boxes": new_program(bundles[0], "c", prefix="boxes"), "model": new_program(bundles[1], "c")}
    options = [*build_options(flags), "-DCMAKE_BUILD_TYPE=Debug"]
    return cmake_application(folder, DRIVERS / "library.cpp", libraries, *options)


@pytest.fixture(scope="module")
def application(bundles):
    return build_application(bundles, bundles[0].with_name("application"), STRICT)


@pytest.fixture
def scenario(application, bundles, tmp_path):
    def run(name, pictures=PICTURES, program=application):
        np.stack(pictures).tofile(tmp_path / "frames")
        done = run_c(tmp_path, name, *bundles, "frames", *pictures[0].shape[1::-1], program=program)
        assert done.stderr == ""
        return done.stdout.splitlines()

    return run


def assert_boxes(line, result):
    boxes = [box.split() for box in line.split(";")[:-1]]
    assert [box[0] for box in boxes] == [list(COLOURS)[label] for label in result.labels] != []
    expected = np.column_stack([result.boxes, result.scores, result.labels])
    np.testing.assert_allclose(np.float32([box[1:] for box in boxes]), expected, atol=2e-3)


def test_frames_give_the_boxes_of_run(scenario, bundles):
    with onnxport.load(bundles[0]) as bundle:
        for line, picture in zip(scenario("one_by_one"), PICTURES, strict=True):
            assert_boxes(line, bundle.run(picture))


def test_a_frame_a_tensor_and_the_released_calls_give_the_embedding_of_run(scenario, bundles):
    lines = scenario("embedding")
    assert lines == [lines[0]] * 3
    (expected,) = onnxport.load(bundles[1]).run(PICTURES[0]).outputs.values()
    np.testing.assert_allclose(np.float32(lines[0].split()), expected[0], atol=1e-5)


def test_a_model_opens_from_memory(scenario):
    lines = scenario("from_memory")
    assert lines[:5] == scenario("one_by_one")
    assert "No file in the settings is called model.onnx" in lines[5]
    assert "onnxruntime cannot load" in lines[6]


def test_a_pool_returns_results_and_errors_in_order(scenario):
    *lines, empty, full = scenario("in_a_pool")
    assert "no known format" in lines.pop(2)
    assert (lines, len(set(lines))) == (scenario("one_by_one"), 5)
    assert ("No frame is pending" in empty, "The pool is full" in full) == (True, True)


@pytest.mark.sweep
def test_a_pool_is_clean_under_the_thread_sanitiser(scenario, bundles, tmp_path):
    program = build_application(bundles, tmp_path / "application", "-fsanitize=thread")
    assert scenario("in_a_pool", PICTURES * 8, program) == scenario("in_a_pool", PICTURES * 8)


def test_a_frame_that_hardware_has_fitted_gives_boxes_in_its_source(scenario, bundles):
    picture = np.zeros((1, 300, 1000, 3), np.uint8)
    picture[0, 40:260, 500:720, 0] = 255
    top, left, height, width = placement = letterbox_placement(picture, HEIGHT, WIDTH, True)
    placed, boxes = scenario("already_fitted", letterbox(picture, placement, HEIGHT, WIDTH, 114))
    assert [*map(int, placed.split())] == [WIDTH, HEIGHT, left, top, width, height, 114]
    assert_boxes(boxes, onnxport.load(bundles[0]).run(picture[0]))


def test_bad_calls_return_errors_and_leave_the_context_usable(scenario):
    *errors, emptied, boxes = scenario("bad_calls")
    causes = [
        *("no known format", "NV12 needs an even width and height", "I420 needs an even", "YUYV needs an even width."),
        *("needs its `color`", "stride of 23", "stride of 1844", "frame is 0x8", "frame is 8x-8", "from 1 to 32768"),
        *("Plane 0 of the NV12", "Plane 2 of the I420", "Plane 1 of the frame has a stride of 3", "source is 100x0"),
        *("must have the model's size", "a rank from 0 to 8", "needs data", "[1, height, width, 3]", "too large"),
        *("takes 1 input(s), and was given 2", "is NULL", "is NULL", "is NULL", "a folder or files", "negative"),
        *("needs a name, data and a size", "settings are NULL", "1 to 64 contexts", "needs settings", "is NULL"),
        *("is NULL", "from 1 to 32768", "placement is NULL"),
    ]
    assert [(cause, error) for cause, error in zip(causes, errors, strict=True) if cause not in error] == []
    assert (emptied, boxes) == ("", scenario("one_by_one")[0])


def symbols_of(file):
    listed = subprocess.run(["nm", "-f", "sysv", file], capture_output=True, text=True, check=True).stdout
    rows = [[field.strip() for field in line.split("|")] for line in listed.splitlines() if "|" in line]
    return [(row[0], row[2], row[6]) for row in rows if "asan" not in row[0]]


def test_the_library_has_only_prefixed_symbols_no_state_and_no_printing(application):
    symbols = symbols_of(application.parent / "boxes/libboxes.a")
    defined = [name for name, kind, _ in symbols if kind.isupper() and kind != "U"]
    assert "boxes_open" in defined
    assert [name for name in defined if not name.startswith("boxes_")] == []
    assert [name for name, _, section in symbols if re.fullmatch(r"\.bss|\.data|\.data\.rel(\.local)?", section)] == []
    used = {name for name, kind, _ in symbols if kind == "U"}
    assert not used & {"printf", "fprintf", "puts", "fputs", "putchar", "stdout", "stderr", "exit", "abort"}


def test_a_prefix_reaches_every_function_of_every_step():
    """The renaming reads the headers, so it would miss a function that is neither declared there nor static."""
    files = {path.relative_to(PROGRAM).as_posix(): path.read_text() for path in PROGRAM.rglob("*.[ch]")}
    files[PUBLIC_HEADER] += PROGRAM.with_name("stream.h.in").read_text()
    sources = "".join(text for name, text in files.items() if name.endswith(".c"))
    defined = set(re.findall(r"^(?!static|typedef|LOOP|WITH_AVX2 static)\w[\w ]*[ *](\w+)\(", sources, re.MULTILINE))
    assert defined - set(re.findall(r"#define (\w+) a_", with_prefix(files, "a")["symbols.h"])) == {"main"}


@pytest.mark.parametrize("compiler", [["cc", "-xc", "-std=c99"], ["c++", "-xc++", "-std=c++17"]], ids=["c", "c++"])
def test_the_headers_of_all_tasks_compile_together(tmp_path, compiler):
    header = (PROGRAM / PUBLIC_HEADER).read_text()
    answers = [PROGRAM / "answer.c", *ROOT.glob("src/onnxport/tasks/**/*.c")]
    for at, answer in enumerate(answers):
        text = header.replace("/* The task's result goes here. */", answer.read_text().partition("#include")[0])
        (tmp_path / f"{at}.h").write_text(with_prefix({PUBLIC_HEADER: text}, f"task{at}")[f"include/task{at}.h"])
    source = "".join(f'#include "{at}.h"\ntask{at}_result result{at};\n' for at in range(len(answers)))
    warnings = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror", "-pedantic"]
    subprocess.run([*compiler, *warnings, "-fsyntax-only", "-"], input=source, text=True, cwd=tmp_path, check=True)


@pytest.mark.parametrize("prefix", ["", "2d", "my-model", "a__b", "a_", "gesicht_ä", "a\n", "$(x)", "a" * 65])
def test_a_prefix_must_be_a_name(prefix):
    with pytest.raises(onnxport.OnnxportError, match="cannot start a name in C"):
        generate_code(read_manifest(RELEASED / "onnx"), find_target("onnx"), "c", prefix)


@pytest.mark.parametrize("prefix", ["math", "String", "rknn", "bundle"])
def test_a_prefix_that_would_clash_is_refused(prefix):
    with pytest.raises(onnxport.OnnxportError, match=f"would clash with .*\n.*my_{prefix}"):
        generate_code(read_manifest(RELEASED / "rknn"), find_target("rknn"), "c", prefix)


def test_the_command_takes_a_prefix_only_for_c(out):
    done = cli("code", RELEASED / "onnx", "--language", "python", "--prefix", "face", "-o", out)
    assert (done.returncode, "names a C library" in done.stderr, out.exists()) == (2, True, False)
    cli("code", RELEASED / "onnx", "--language", "c", "--prefix", "face", "-o", out)
    assert [path.name for path in (out / "include").iterdir()] == ["face.h"]


@pytest.mark.sweep
def test_weights_in_a_second_file_open_from_memory(bundles, tmp_path):
    program, graph = make_with_driver(new_program(bundles[0], "c"), with_onnxruntime()), tmp_path / "model.onnx"
    model = onnx.load(bundles[0] / "model.onnx")
    onnx.save(model, graph, save_as_external_data=True, location="weights", size_threshold=64)
    Image.fromarray(PICTURES[0]).save(picture := tmp_path / "picture.ppm")
    found = run_c(program, picture, 0, 0, 1, graph, tmp_path / "weights", program="./from_memory").stdout
    assert found.splitlines() == run_c(program, bundles[0], picture).stdout.splitlines()[1:] != []
    # The file in the working folder must not stand in for one that the settings lack.
    assert run_c(tmp_path, picture, 0, 0, 1, graph, program=program / "from_memory", check=False).returncode == 1


@pytest.mark.sweep
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_example_finds_the_boxes_of_run_in_nv12_frames(data, tmp_path, sanitizers):
    width, height, stride = 1280, 720, 1408
    models = {"face": ("yunet_n_dynamic", {"shape": "640x640"}), "yolo": ("yolov8n", {})}
    bundles = {
        name: onnxport.export(
            data / f"models/{file}.onnx", to="onnx", out=tmp_path / name, task="detection", verify=False, **options
        ).path
        for name, (file, options) in models.items()
    }
    libraries = {name: new_program(bundle, "c", prefix=name) for name, bundle in bundles.items()}
    source, flags = ROOT / "examples/two_models.cpp", f"-g -fsanitize={sanitizers} -fno-sanitize-recover=all"
    assert len(source.read_text().splitlines()) <= 40
    program = cmake_application(tmp_path / "application", source, libraries, *build_options(flags))

    photos = [data / "coco/images/000000001000.jpg", *sorted((data / "coco-people/images").iterdir())[:3]]
    photos = [np.asarray(Image.open(photo).convert("RGB").resize((width, height))) for photo in photos]
    frames = [as_nv12(photo, "BT709_LIMITED", stride) for photo in photos]
    np.stack(frames).tofile(tmp_path / "frames")
    arguments = [*bundles.values(), "frames", width, height, stride]
    (tmp_path / "leaks").write_text("leak:cpuinfo_")  # onnxruntime keeps its list of the processors until the end.
    leaks = {"ASAN_OPTIONS": "detect_leaks=1", "LSAN_OPTIONS": "suppressions=leaks:print_suppressions=0"}
    done = run_c(tmp_path, *arguments, program=program, **leaks)
    assert done.stderr == ""
    rows, driver = [line.split() for line in done.stdout.splitlines()], build_driver(tmp_path, "-O1")
    for name, path in bundles.items():
        assert sum(row[1] == name for row in rows) >= 8
        with onnxport.load(path) as bundle:
            for number, frame in enumerate(frames):
                result = bundle.run(to_rgb(driver, frame, "NV12", "BT709_LIMITED", width, height))
                found = np.float32([row[2:] for row in rows if row[:2] == [str(number), name]]).reshape(-1, 6)
                np.testing.assert_allclose(found[:, :4], result.boxes, atol=0.02)
                np.testing.assert_allclose(found[:, 4:], np.column_stack([result.scores, result.labels]), atol=1e-4)
