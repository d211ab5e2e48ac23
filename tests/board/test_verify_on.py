"""`verify --on`, through a real sshd into BusyBox."""

import json
import shutil

import pytest
from applications import build, write_photos, write_project

import onnxport
from boards import ONNXRUNTIME, PACKAGES, script
from converted import PICTURES, small_network
from detectors import square_detector, write_squares
from onnxport import OnnxportError
from onnxport.formats.bundle import private_folder, read_manifest, write_manifest
from onnxport.sources.nemo import framework
from streams import DENOISER, denoiser, recording
from support import ROOT, cli, snapshot, sweep_except

SWAP = "return run(session, names, {name: value[:, ::-1].copy() for name, value in feeds.items()})"


@pytest.fixture(scope="module")
def exported(tmp_path_factory, faces):
    folder = tmp_path_factory.mktemp("exported")
    source = small_network(folder / "m.onnx")
    onnxport.export(source, to="onnx", out=folder / "stored", samples=faces, save_samples=True, **PICTURES)
    onnxport.export(square_detector(folder / "d.onnx"), to="onnx", out=folder / "detector", task="detection")
    write_squares(folder, 12)
    return folder


@pytest.fixture
def here(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "here")


def test_stored_samples_pass_in_a_program_that_is_built_here(board, here):
    board.add_library(ONNXRUNTIME / "lib")
    before = snapshot(here / "stored")
    done = cli("verify", "stored", "--on", board.ssh, "--json", cwd=here)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["warnings"]) == (0, "passed", []), done.stdout
    assert result["program"].startswith("C, built here by quick-cc, with libonnxruntime.so")
    assert (result["board"]["libc"], result["board"]["compiler"], result["board"]["python"]) == ("glibc", None, None)
    assert (len(result["checks"][0]["samples"]), result["step_samples"]) == (6, 7)
    timing = result["timing"]
    assert timing["runs"] >= 6
    for part in ("preparation", "network", "total"):
        assert 0 < timing[part]["median_ms"] <= timing[part]["p95_ms"] <= timing["total"]["p95_ms"]
    board.assert_is_left_clean()

    report = here / result["report"]
    assert (report.parent.name, report.stat().st_mode & 0o77) == ("stored.private", 0)
    assert "127.0.0.1" in report.read_text()
    assert json.loads(report.with_suffix(".json").read_text()) == result
    assert snapshot(here / "stored") == before


def test_samples_and_labels_need_no_stored_ones_and_the_boards_compiler_serves(board, here, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(board.tools))
    board.add_library(ONNXRUNTIME / "lib")
    board.add_compiler()
    with pytest.raises(OnnxportError, match="holds no stored samples to run"):
        onnxport.verify(here / "detector", on=board.ssh)
    result = onnxport.verify(here / "detector", on=board.ssh, samples=here / "images", labels=here / "labels")
    assert (result.verdict, result.reason) == ("passed", None)
    assert result.program.startswith("C, built on the board by cc")
    assert result.checks[0].against_bundle
    expected = onnxport.evaluate(here / "detector", samples=here / "images", labels=here / "labels")
    assert (result.accuracy.bundle, result.accuracy.samples) == (pytest.approx(expected.value), 12)
    board.assert_is_left_clean()

    # The new private folder does not stop the next export, which removes the report of the earlier build.
    assert len(list(private_folder(here / "detector").glob("board-127.0.0.1-*"))) == 2
    onnxport.export(here / "d.onnx", to="onnx", out=here / "detector", task="detection", samples=here / "images")
    assert not list(private_folder(here / "detector").glob("board-*"))


def test_python_serves_where_the_c_program_does_not_start(board, here):
    board.write("usr/lib/libonnxruntime.so", "damaged")
    board.add_python("onnxruntime")
    done = cli("verify", "detector", "--on", board.ssh, "--samples", "images", "--labels", "labels", cwd=here)
    assert done.stdout.startswith("passed: The board agrees with the bundle on this machine"), done.stderr
    for words in (
        "Program   Python 3.",
        "for the board (95%",
        "  Postprocessing  ",
        "it does not start",
        "libonnxruntime.so",
    ):
        assert words in done.stdout


def test_a_board_without_a_way_is_told_what_to_install(board, here, monkeypatch):
    with pytest.raises(OnnxportError, match=r"(?s)has no libonnxruntime\.so.*pip install numpy pillow onnxruntime"):
        onnxport.verify(here / "stored", on=board.ssh)
    board.add_library(ONNXRUNTIME / "lib")
    board.add_python()
    monkeypatch.setenv("ONNXRUNTIME", str(here))
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(board.tools))
    with pytest.raises(OnnxportError, match=r"(?s)apt install gcc.*Set ONNXRUNTIME.*cannot import onnxruntime"):
        onnxport.verify(here / "stored", on=board.ssh)


@pytest.mark.parametrize("stored", sweep_except([True, False], True))
def test_a_runtime_that_swaps_red_and_blue_fails_and_the_mistake_is_named(board, here, faces, stored):
    board.add_altered_runtime(SWAP)
    result = onnxport.verify(here / "stored", on=board.ssh, samples=None if stored else faces)
    assert (result.verdict, result.mistakes, result.timing) == ("failed", ["channel-order"], None)
    assert "the channels were swapped, BGR for RGB" in result.reason


@pytest.mark.parametrize(
    ("edit", "words", "mistakes"),
    [
        ("s/ORDER_RGB/ORDER_BGR/", "preprocessing gives model.onnx another input", ["channel-order"]),
        pytest.param("s/ 0\\.25,/ 0.999,/", "postprocessing gives another answer", [], marks=pytest.mark.sweep),
    ],
)
def test_wrong_steps_on_the_board_fail_although_its_network_is_right(board, here, edit, words, mistakes):
    board.add_library(ONNXRUNTIME / "lib")
    script(board.tools / "quick-cc", f"[ -f bundle.c ] && sed -i '{edit}' bundle.c\nexec cc \"$@\" -O0")
    result = onnxport.verify(here / "detector", on=board.ssh, samples=here / "images")
    assert (result.verdict, result.checks[0].verdict, result.mistakes) == ("failed", "passed", mistakes)
    assert words in result.reason


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("earlier.append(run(session, names, feeds)); return earlier[max(len(earlier) - 2, 0)]", "disagrees with"),
        (
            "return [each[:, :5] for each in run(session, names, feeds)]",
            "is float32 [1, 5], and must be float32 [1, 12]",
        ),
        ("return []", "It gives 0 outputs"),
        (
            "earlier.append(0); return [each * (len(earlier) < 40) for each in run(session, names, feeds)]",
            "than it did",
        ),
    ],
    ids=["stale", "partial", "missing", "under load"],
)
def test_stale_and_partial_outputs_fail(board, here, change, words):
    board.add_altered_runtime(change)
    result = onnxport.verify(here / "stored", on=board.ssh)
    assert result.verdict == "failed"
    assert words in result.reason


@pytest.mark.sweep
def test_outputs_that_go_stale_only_within_the_whole_program_fail(board, here):
    is_whole = "sys._getframe(2).f_code.co_name == 'run_watched'"
    board.add_altered_runtime(f"earlier.append(run(session, names, feeds)); return earlier[0 if {is_whole} else -1]")
    result = onnxport.verify(here / "stored", on=board.ssh)
    assert (result.verdict, result.checks[0].verdict, "stale buffer" in result.reason) == ("failed", "passed", True)


@pytest.mark.sweep
@pytest.mark.parametrize("shell", ["dash", "bash", "mksh"])
def test_the_shells_of_debian_and_android_serve_too(board, here, shell):
    board.add_library(ONNXRUNTIME / "lib")
    (board.root / "bin/sh").unlink()
    shutil.copy(shutil.which(shell), board.root / "bin/sh")
    for on in (board.ssh, "adb://old"):
        result = onnxport.verify(here / "stored", on=on)
        assert (result.verdict, result.warnings) == ("passed", [])
        board.assert_is_left_clean()


@pytest.mark.sweep
def test_openvino_in_c(board, here, monkeypatch):
    onnxport.export(here / "m.onnx", to="openvino", out=here / "b", save_samples=True, **PICTURES)
    monkeypatch.setenv("OPENVINO", str(PACKAGES / "openvino"))
    board.add_library((PACKAGES / "openvino/libs").resolve())
    board.share("/sys")
    result = onnxport.verify(here / "b", on=board.ssh)
    assert (result.verdict, result.reason, result.program[:2]) == ("passed", None, "C,")


@pytest.mark.sweep
def test_litert_in_c_needs_no_header(board, here):
    onnxport.export(here / "m.onnx", to="litert", out=here / "b", save_samples=True, **PICTURES)
    board.add_library((PACKAGES / "ai_edge_litert").resolve())
    board.share("/sys")
    result = onnxport.verify(here / "b", on=board.ssh)
    assert (result.verdict, result.reason, result.program[:2]) == ("passed", None, "C,")


def test_a_board_cannot_make_up_for_the_export(board, here, faces):
    board.add_python("onnxruntime")
    onnxport.export(here / "m.onnx", to="onnx", out=here / "unverified", verify=False, **PICTURES)
    result = onnxport.verify(here / "unverified", on=board.ssh, samples=faces)
    assert (result.verdict, result.checks[0].verdict) == ("unchecked", "passed")
    manifest = read_manifest(here / "stored")
    manifest.doubt(["The anchors were assumed."])
    write_manifest(here / "stored", manifest)
    result = onnxport.verify(here / "stored", on=board.ssh)
    assert (result.verdict, result.reason) == ("inconclusive", "The anchors were assumed.")
    (here / "stored/model.onnx").write_bytes(b"other")
    assert onnxport.verify(here / "stored", on=board.ssh).verdict == "failed"


@pytest.mark.parametrize("language", ["c", pytest.param("python", marks=pytest.mark.sweep)])
def test_a_speech_bundle_gives_its_words(board, tmp_path, monkeypatch, language):
    bundle = tmp_path / "digits"
    recording = ROOT / "examples/digits.flac"
    monkeypatch.setattr(framework, "installed_version", lambda: None)  # NeMo starts slowly.
    onnxport.export(ROOT / "examples/digits.nemo", to="sherpa-onnx", out=bundle, samples=recording, save_samples=True)
    monkeypatch.setenv("SHERPA_ONNX", str(PACKAGES / "sherpa_onnx"))
    board.add_library((PACKAGES / "sherpa_onnx/lib").resolve())
    board.add_python("sherpa_onnx")
    with onnxport.load(bundle) as loaded:
        words = loaded.run(recording).text
    for samples in (None, recording):
        result = onnxport.verify(bundle, on=board.ssh, language=language, samples=samples)
        assert (result.verdict, result.reason, result.program[0].lower()) == ("passed", None, language[0])
        assert result.timing.network.median_ms > 0
    assert [each.candidate for each in result.checks[0].outputs[0].transcripts] == [words]


@pytest.mark.sweep
def test_a_model_with_state_runs_its_whole_stream(board, tmp_path):
    samples = [recording(tmp_path / f"{seed}.wav", seed=seed) for seed in range(2)]
    bundle = tmp_path / "b"
    onnxport.export(
        denoiser(tmp_path / "m.onnx"), to="onnx", out=bundle, samples=samples, save_samples=True, **DENOISER
    )
    board.add_library(ONNXRUNTIME / "lib")
    board.add_altered_runtime("return run(session, names, feeds | {'cache_in': 0 * feeds['cache_in']})")
    for given in (None, samples):
        result = onnxport.verify(bundle, on=board.ssh, samples=given)
        assert (result.verdict, result.reason, result.step_samples) == ("passed", None, 2)
        assert onnxport.verify(bundle, on=board.ssh, samples=given, language="python").verdict == "failed"


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("application"), whole="save_samples = true")
    assert build(folder).status == "passed"
    return folder / "door", write_photos(folder / "others", range(4), each=3, seed=1)


def test_an_application_is_checked_whole(board, application):
    door, photos = application
    board.add_library(ONNXRUNTIME / "lib")
    result = onnxport.verify(door, on=board.ssh, samples=photos, labels=photos)
    assert (result.verdict, result.reason) == ("passed", None)
    assert [check.file for check in result.checks] == ["stage1/model.onnx", "stage2/model.onnx", "stage1 + stage2"]
    assert (result.accuracy.metric, result.accuracy.bundle, result.step_samples) == ("rank1", 1, 9)
    assert result.timing.decoding.median_ms > 0


@pytest.mark.sweep
def test_an_applications_stored_samples_show_the_stage_that_is_wrong(board, application):
    is_bad = "feeds['x'].shape[-1] == 16 and 'BAD' in os.environ"
    board.add_altered_runtime(f"{SWAP} if {is_bad} else run(session, names, feeds)")
    assert onnxport.verify(application[0], on=board.ssh).verdict == "passed"
    board.configure(BAD=1)
    result = onnxport.verify(application[0], on=board.ssh)
    assert (result.verdict, result.mistakes) == ("failed", ["channel-order"])
    assert result.reason.startswith("In stage2: ")


@pytest.mark.parametrize("serial", sweep_except(["new", "old"], "old"))
def test_adb_with_and_without_a_terminal(board, here, serial):
    board.add_python("onnxruntime")
    result = onnxport.verify(here / "stored", on=f"adb://{serial}", language="python")
    assert (result.verdict, result.warnings, result.board.address) == ("passed", [], f"adb://{serial}")
    board.assert_is_left_clean()


def test_the_boards_words_reach_neither_the_terminal_nor_the_page_as_code(board, here):
    markup = "\x1b]0;title\x07<script>alert(1)</script>[bold]"
    board.write("sys/firmware/devicetree/base/model", markup + "x" * 100_000)
    board.add_altered_runtime(f"print({markup!r} * 9000, {markup!r}, sep='\\n', flush=True); sys.exit(3)")
    done = cli("verify", "stored", "--on", board.ssh, cwd=here)
    (report,) = (here / "stored.private").glob("board-*.html")
    assert (done.returncode, "ended with status 3" in done.stdout, "alert(1)" in done.stdout) == (1, True, True)
    assert len(done.stdout) < 4000
    for text in (done.stdout, done.stderr, report.read_text()):
        assert not {"\x1b", "\x07"} & set(text)
    assert "<script" not in report.read_text()


def test_options_that_do_not_go_together_are_refused_before_any_connection(board, here):
    for options, words in [
        ({"on": board.ssh, "labels": here / "labels"}, "--labels needs --samples"),
        ({"on": board.ssh, "device_outputs": here}, "--on takes the place"),
        ({"on": board.ssh, "samples": here / "none"}, "does not exist"),
        ({"on": board.ssh, "timeout": 0}, "--timeout 0"),
        ({"on": board.ssh, "language": "go"}, "--language go"),
        ({"on": board.ssh, "mean": 1}, "--mean does not apply"),
        ({"timeout": 5}, "--timeout applies only to a check on a board"),
    ]:
        with pytest.raises(OnnxportError, match=words):
            onnxport.verify(here / "stored", **options)
    assert not (board.root.parent / "ssh.pid").exists()
