import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from applications import PEOPLE, build, pattern_model, picture_of, write_photos, write_project, write_recipe
from PIL import Image

import onnxport
from onnxport import OnnxportError
from onnxport.core.gallery import measured_threshold
from onnxport.formats.bundle import private_folder, read_manifest, write_manifest
from onnxport.inference.project import write_project as write_code
from onnxport.packing import write_pack
from onnxport.recipes import application
from onnxport.recipes.read import read_recipe
from programs import (
    DRIVERS,
    PLAIN,
    STRICT,
    cmake_application,
    make,
    new_program,
    python_results,
    run_c,
    with_onnxruntime,
)
from support import cli, snapshot, sweep_except

INT8 = 'precision = "int8"'


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """An application whose second stage is int8. Tests that change it take `project`."""
    folder = write_project(tmp_path_factory.mktemp("application"), last=f'task = "embedding"\n{INT8}')
    write_photos(folder / "gallery", range(4), each=2, seed=1)
    row = build(folder)
    assert (row.status, row.reason) == ("passed", None)
    return folder


@pytest.fixture
def project(built, tmp_path):
    return shutil.copytree(built, tmp_path / "project")


def names_by_corner(result):
    return {tuple(np.rint(box[:2] / 16) * 16): name for box, name in zip(result.boxes, result.identities, strict=True)}


def test_the_verdict_is_on_the_final_answer_with_its_interval(built):
    manifest = read_manifest(built / "door")
    (check,) = manifest.checks
    answers, regions = check.outputs
    low, high = answers.agreement_interval
    assert (answers.measure, answers.min_agreement, regions.agreement) == ("embedding similarity", 0.95, 1)
    assert 0.95 < low < answers.agreement <= high <= 1
    assert (manifest.accuracy.metric, manifest.accuracy.bundle, manifest.accuracy.samples) == ("rank1", 1, 36)
    stages = [(stage.task, stage.precision, stage.runs_for_each) for stage in manifest.application.stages]
    assert stages == [("detection", "fp32", "frame"), ("embedding", "int8", "region")]


def test_inspect_and_the_report_show_both_stages(built):
    printed = cli("inspect", built / "door").stdout
    assert "Ran       stage1 + stage2 (int8)" in printed
    assert "Stage 2   pattern.onnx (embedding) to onnx in int8, run for each region" in printed
    page = (built / "door/report.html").read_text()
    assert re.findall(r'href="(stage.*?)"', page) == ["stage1/report.html", "stage2/report.html"]
    assert "A gallery match needs a cosine of at least 0." in page


def test_no_photo_that_shaped_a_stage_tests_the_application(built):
    whole = read_manifest(built / "door.private")
    tested, fitted = set(whole.checks[0].samples), set(whole.application.calibration_samples)
    assert (len(tested), len(fitted), tested & fitted) == (36, 36, set())
    assert not {name.split("/")[0] for name in tested} & {name.split("/")[0] for name in fitted}
    second = read_manifest(private_folder(built / "door/stage2"))
    assert len(second.source.calibration) == 36
    assert {*second.budget.choice_samples, *second.budget.calibration_samples} <= second.source.calibration.keys()


def test_nothing_from_the_samples_is_in_the_bundle(built):
    files = snapshot(built / "door")
    stage_files = ["model.onnx", "onnxport.json", "report.html"]
    expected = [*stage_files[1:], *(f"stage{number}/{name}" for number in (1, 2) for name in stage_files)]
    assert sorted(files) == expected
    assert [name for name, content in files.items() if re.search(rb"secret|hidden\d|photos|data:image", content)] == []
    assert b"secret" in (built / "door.private/onnxport.json").read_bytes()


def test_a_gallery_names_its_people_and_nobody_else(built):
    people = [0, 1, 2, 3, 3, 7, 20, 21]
    picture, corners = picture_of(people, seed=5)
    result = onnxport.load(built / "door", gallery=built / "gallery").run(picture)
    expected = [f"secret{person:02}" if person < 4 else None for person in people]
    assert names_by_corner(result) == dict(zip(corners, expected, strict=True))
    np.testing.assert_allclose(np.linalg.norm(result.embeddings, axis=1), np.ones(8), 1e-6)


def test_a_picture_without_regions_has_empty_answers(built):
    result = onnxport.load(built / "door", gallery=built / "gallery").run(picture_of([])[0])
    assert (result.boxes.shape, result.embeddings.shape, result.identities, result.texts) == ((0, 4), (0, 24), [], None)


def test_run_prints_and_writes_each_region(built, tmp_path):
    Image.fromarray(picture_of([2, 9])[0]).save(tmp_path / "two.png")
    options = ["--gallery", built / "gallery", "-o", tmp_path / "results", "--crops", "--json"]
    printed = json.loads(cli("run", built / "door", tmp_path / "two.png", *options).stdout)
    (result,) = printed["results"]
    assert (sorted(result["identities"], key=str), len(result["boxes"])) == ([None, "secret02"], 2)
    assert min(result["similarities"]) < printed["match_threshold"] < max(result["similarities"])
    written = ["crops/two.0.region.png", "crops/two.1.region.png", "two.overlay.png", "two.regions.json"]
    assert sorted(snapshot(tmp_path / "results").keys() - {".onnxport-run"}) == written


@pytest.mark.parametrize("people", [[], [1, 2]])
def test_a_gallery_refuses_a_picture_that_does_not_show_one_person(built, tmp_path, people):
    Image.fromarray(picture_of(people)[0]).save(tmp_path / "Ada.png")
    with pytest.raises(OnnxportError, match=r"finds nothing, or several things of a similar size: Ada\.png"):
        onnxport.load(built / "door", gallery=tmp_path)


def test_a_plain_embedding_takes_a_gallery_and_needs_a_threshold(built, tmp_path):
    def square(person, seed):
        picture, ((left, top),) = picture_of([person], seed)
        return picture[top : top + 16, left : left + 16]

    Image.fromarray(square(1, 0)).save(tmp_path / "Ada.png")
    with pytest.raises(OnnxportError, match="No threshold was measured"):
        onnxport.load(built / "door/stage2", gallery=tmp_path)
    bundle = onnxport.load(built / "door/stage2", gallery=tmp_path, match_threshold=0.9)
    assert [bundle.run(square(person, 1)).identities for person in (1, 2)] == [["Ada"], [None]]


def test_eval_counts_a_picture_without_a_region_as_a_miss(built, tmp_path):
    photos = write_photos(tmp_path / "photos", range(2), each=3, seed=2)
    for person in ("secret00", "secret01"):
        Image.fromarray(picture_of([])[0]).save(photos / person / "empty.png")
    score = onnxport.evaluate(built / "door", samples=photos, labels=photos)
    assert (score.metric, score.value, score.samples, score.precision) == ("rank1", 0.75, 8, "int8")
    assert score.metrics.accept_rates.impostor_pairs == 9


def test_a_pack_holds_both_models_and_runs(built, tmp_path):
    write_pack(built / "door", tmp_path / "pack")
    write_pack(built / "door", tmp_path / "pack")
    files = ["onnxport.json", *(f"stage{n}/{name}" for n in (1, 2) for name in ("model.onnx", "onnxport.json"))]
    assert sorted(snapshot(tmp_path / "pack")) == files
    result = onnxport.load(tmp_path / "pack", gallery=built / "gallery").run(picture_of([1])[0])
    assert result.identities == ["secret01"]
    assert onnxport.verify(tmp_path / "pack").verdict == "unchecked"
    (tmp_path / "pack/stage2/model.onnx").write_bytes(b"other")
    assert onnxport.verify(tmp_path / "pack").reason == "Changed or missing since the export: stage2/model.onnx."


def change_a_photo(folder):
    Image.fromarray(picture_of([0], 99)[0]).save(folder / "photos/secret00/hidden0.png")


@pytest.mark.parametrize(
    ("change", "because"),
    [
        (lambda folder: None, None),
        (lambda folder: shutil.rmtree(folder / "door.private"), None),
        (change_a_photo, "the samples changed"),
        (lambda folder: pattern_model(folder / "pattern.onnx", outlier=1), "in stage2, the source changed"),
        (lambda folder: write_recipe(folder), "in stage2, precision changed"),
        (lambda folder: (folder / "door/stage1/model.onnx").write_text(""), "stage1/model.onnx changed in the bundle"),
    ],
)
def test_only_a_change_builds_it_again(project, monkeypatch, change, because):
    def stop(export):
        raise OnnxportError("It would be built.", "")

    monkeypatch.setattr("onnxport.recipes.build_application", stop)
    change(project)
    row = build(project)
    assert (row.status, row.built_because) == ("error" if because else "unchanged", because)


def plant(monkeypatch, stage, fault):
    """Change a stage's outputs only in the final comparison, so that its own check passes."""
    built = application._Build._built

    def faulty(self, at):
        own = built(self, at)
        if at != stage:
            return own

        class Task(type(own.task)):
            def answer(self, *arguments):
                return fault(own.task.answer(*arguments).copy())

        return replace(own, task=Task(**vars(own.task)))

    monkeypatch.setattr(application._Build, "_built", faulty)


def shifted(rows):
    rows[:, [1, 3]] += 3
    return rows


def mixed_up(answer):
    return answer + 0.6 * answer[:, ::-1]


@pytest.mark.parametrize(("stage", "fault"), sweep_except([(0, shifted), (1, mixed_up)], (0, shifted)))
def test_a_failure_names_its_stage_and_leaves_the_earlier_bundle(project, monkeypatch, stage, fault):
    before = snapshot(project / "door"), snapshot(project / "door.private")
    plant(monkeypatch, stage, fault)
    row = build(write_recipe(project))
    assert (row.status, row.application.lost_by) == ("failed", f"stage{stage + 1}")
    assert re.search(
        rf"embedding similarity is .* below the threshold.*\n  Stage {stage + 1} .* loses the most", row.reason
    )
    assert row.application.stages[1 - stage].agreement_alone == 1
    assert (snapshot(project / "door"), snapshot(project / "door.private")) == before
    failed = snapshot(project / "door.failed")
    assert sorted(failed) == ["onnxport.json", "report.html", "stage1/report.html", "stage2/report.html"]
    assert not any(b"secret" in content for content in failed.values())


@pytest.mark.sweep
def test_regions_that_the_build_loses_fail_it(project, monkeypatch):
    plant(monkeypatch, 0, lambda rows: rows[rows[:, 0] > 100])
    row = build(write_recipe(project))
    assert (row.status, row.application.lost_by) == ("failed", "stage1")


@pytest.mark.sweep
def test_a_stage_that_fails_alone_fails_the_application_and_the_next_build_clears_that(project):
    pattern_model(project / "pattern.onnx", outlier=3000)
    row = build(write_recipe(project, last='task = "embedding"\nrecipe = "fp16"'))
    assert (row.status, row.application.lost_by) == ("failed", "stage2")
    assert row.reason.startswith("Stage 2 (pattern.onnx), compared alone: ")
    assert not any(
        b"hidden" in content for name, content in snapshot(project / "door.failed").items() if "json" in name
    )
    assert build(write_recipe(project, "save_samples = true")).status == "passed"
    assert sorted(path.name for path in project.glob("door*")) == ["door", "door.private"]
    verification = onnxport.verify(project / "door")
    assert (verification.verdict, {check.file for check in verification.checks}) == (
        "passed",
        {"stage1/model.onnx", "stage2/model.onnx"},
    )


@pytest.mark.sweep
def test_the_second_stage_is_calibrated_on_the_regions_of_the_build(project, monkeypatch):
    seen = []
    export = application.run_export

    def spy(source, to, out, options):
        seen.append([np.asarray(Image.open(file)).shape for file in options.calibration])
        return export(source, to, out, options)

    monkeypatch.setattr(application, "run_export", spy)
    (project / "door/report.html").unlink()
    plant(monkeypatch, 0, lambda rows: np.rint(rows[:, [0, 1, 0, 1, 4, 5]]) + np.array([0, 0, 9, 7, 0, 0]))
    row = build(write_recipe(project, last=f'task = "embedding"\n{INT8}'))
    assert [set(shapes) for shapes in seen] == [set(), {(7, 9, 3)}], row.reason


@pytest.mark.sweep
def test_too_few_samples_or_none_are_inconclusive(project):
    write_photos(project / "few", range(4), each=2)
    row = build(write_recipe(project, last=f'task = "embedding"\n{INT8}', data='samples = "few"'))
    assert (row.status, "4 test samples are not enough to decide" in row.reason) == ("inconclusive", True)
    assert row.application.lost_by is None
    half = 'task = "embedding"\nprecision = "fp16"\nmin_agreement = 0.99'
    row = build(write_recipe(project, last=half, data='samples = "few"'))
    assert (row.status, "not enough to decide" in row.reason) == ("inconclusive", True)
    row = build(write_recipe(project, data=""))
    assert (row.status, "Give samples to compare the final answer" in row.reason) == ("inconclusive", True)
    assert not (project / "door.private").exists()


@pytest.mark.sweep
def test_a_wrong_channel_order_in_the_second_stage_is_a_doubt(project):
    pattern_model(project / "pattern.onnx", classes=True)
    (project / "names.txt").write_text("".join(f"secret{person:02}\n" for person in range(PEOPLE)))
    row = build(write_recipe(project, last='task = "classification"\nclasses = "names.txt"\nchannel_order = "bgr"'))
    assert row.status == "inconclusive"
    assert re.match(r"Stage 2: The preprocessing is probably wrong.* to 1 with: --channel-order rgb", row.reason)


def test_the_users_files_in_a_stage_are_not_lost(project):
    (project / "door/stage1/notes.txt").write_text("mine")
    before = snapshot(project / "door")
    row = build(write_recipe(project, data="verify = false"))
    assert (row.status, snapshot(project / "door")) == ("error", before)
    assert "stage1 holds files that are not part of the earlier bundle" in row.reason
    with pytest.raises(OnnxportError, match="is a stage of the application"):
        onnxport.export(project / "pattern.onnx", to="onnx", out=project / "door/stage2")


@pytest.mark.sweep
def test_a_detector_and_a_classifier_need_no_new_code(project):
    pattern_model(project / "pattern.onnx", classes=True)
    (project / "names.txt").write_text("".join(f"secret{person:02}\n" for person in range(PEOPLE)))
    Image.fromarray(picture_of([])[0]).save(project / "photos/secret00/empty.png")
    row = build(write_recipe(project, last='task = "classification"\nclasses = "names.txt"'))
    assert (row.status, row.metric, row.accuracy) == ("passed", "top1", 72 / 73)
    picture, _ = picture_of([7], 3)
    result = onnxport.load(project / "door").run(picture)
    (answer,) = result.summary().json["answers"]
    assert (answer["class"], answer["top"][0]["name"]) == ({"label": 7, "name": "secret07"}, "secret07")
    Image.fromarray(picture).save(project / "one.png")
    regions, answers = python_results(project / "door", project / "one.png")
    np.testing.assert_array_equal(regions, result.outputs["regions"])
    np.testing.assert_allclose(answers, result.outputs["answers"], atol=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"first": 'samples = "photos"'}, "application 1: stage 1: samples holds for the whole application"),
        ({"first": "shap = 1"}, "stage 1: There is no key 'shap'"),
        ({"last": "[[application.stage]]"}, "has two stages, and this one has 3"),
        ({"last": "[[stage]]"}, "There is a stage outside an application"),
        ({"whole": 'chip = "rk3568"'}, "chip does not apply to onnx"),
        ({"first": 'to = ["onnx", "ncnn"]'}, "to is a list"),
        ({"whole": "max_drop = 0.01"}, "--max-drop has no effect without --precision"),
        ({"data": 'labels = "photos"'}, "--labels has no effect without --samples"),
        ({"data": 'samples = "photos"\nverify = false'}, "samples has no effect with verify = false"),
    ],
)
def test_a_slip_in_the_recipe_stops_it_before_any_build(tmp_path, keys, message):
    with pytest.raises(OnnxportError, match=re.escape(message)):
        read_recipe(write_recipe(tmp_path, **keys))


def test_a_stage_takes_the_keys_of_the_application_unless_it_has_its_own(tmp_path):
    write_recipe(tmp_path, f'{INT8}\nchip = "rk3568"\nmin_agreement = 0.9', 'to = "rknn"', 'precision = "fp32"')
    (read,) = read_recipe(tmp_path)
    stages = [(stage.to, stage.chip, stage.options.precision, stage.options.min_agreement) for stage in read.stages]
    assert (stages, read.options.min_agreement) == (
        [("rknn", "rk3568", "int8", None), ("onnx", None, "fp32", None)],
        0.9,
    )


@pytest.mark.parametrize(("own", "threshold"), [("", 0.5), ("line_threshold = 0", 0)])
def test_a_recogniser_in_an_application_drops_unsure_lines(tmp_path, own, threshold):
    (read,) = read_recipe(write_recipe(tmp_path, last=f'task = "text-recognition"\n{own}'))
    assert read.stages[1].options.line_threshold == threshold


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('task = "embedding"', "", "Stage 2: The task of pattern.onnx could only be guessed"),
        ("mean = 32\nstd = 32", "", "The mean and std of stage 2 are unknown"),
        ('"detector.onnx"\ntask = "detection"', '"pattern.onnx"\ntask = "embedding"\nstd = 1', "finds no regions"),
    ],
)
def test_stages_that_do_not_go_together_are_refused(project, old, new, message):
    recipe = write_recipe(project) / "onnxport.toml"
    recipe.write_text(recipe.read_text().replace(old, new))
    row = build(project)
    assert (row.status, message in row.reason) == ("error", True), row.reason


def printed_names(text):
    corners = [
        (round(int(x) / 16) * 16, round(int(y) / 16) * 16) for x, y in re.findall(r": \((\d+), (\d+)\) to", text)
    ]
    names = [
        None if name == "unknown" else name for name in re.findall(r"^  (\w+) \(-?\d\.\d\d\)$", text, re.MULTILINE)
    ]
    return dict(zip(corners, names, strict=True))


@pytest.fixture(scope="module")
def program(built, tmp_path_factory):
    """The C library with `identify`, and a gallery that it has saved."""
    folder = tmp_path_factory.mktemp("c")
    write_code(built / "door", "c", folder, prefix="door")
    make(folder, "identify", with_onnxruntime(), flags=f"{STRICT} {PLAIN}")
    for person in sorted((built / "gallery").iterdir()):
        for file in person.iterdir():
            Image.open(file).save(folder / f"{file.stem}.ppm")
        pictures = folder.glob("hidden*.ppm")
        run_c(folder, built / "door", "people.bin", "--enrol", person.name, *pictures, program="./identify")
    return folder


@pytest.mark.parametrize("count", [0, 200])
def test_c_gives_the_names_that_run_gives(built, program, count):
    picture, _ = picture_of([person % 10 for person in range(count)])
    Image.fromarray(picture).save(program / "crowd.ppm")
    printed = run_c(program, built / "door", "people.bin", "crowd.ppm", program="./identify").stdout
    for gallery in (built / "gallery", program / "people.bin"):
        result = onnxport.load(built / "door", gallery=gallery).run(picture)
        assert printed_names(printed) == names_by_corner(result)
    assert (len(result.identities), result.identities.count(None)) == (count, count * 6 // 10)


def test_a_library_refuses_the_same_models_with_another_threshold(built, program, project):
    manifest = read_manifest(project / "door")
    assert manifest.application.match_threshold == measured_threshold(manifest) > 0
    manifest.application.match_threshold += 1e-5  # The old value is the start of the new one.
    write_manifest(project / "door", manifest)
    done = run_c(program, project / "door", "people.bin", "hidden0.ppm", program="./identify", check=False)
    assert (done.returncode, "another match threshold" in done.stderr) == (1, True)


def test_a_gallery_of_another_build_or_a_damaged_one_is_refused(built, program, project):
    def error_of(bundle, content):
        (project / "other.bin").write_bytes(content)
        done = run_c(program, bundle, project / "other.bin", "hidden0.ppm", program="./identify", check=False)
        assert done.returncode == 1
        return done.stderr

    saved = (program / "people.bin").read_bytes()
    assert "is not a gallery" in error_of(built / "door", b"P6")
    assert "is damaged" in error_of(built / "door", saved[:-1])
    assert "is damaged" in error_of(built / "door", saved + b"0")
    own = read_manifest(built / "door").application.build
    assert build(write_recipe(project, data="verify = false")).status == "unchecked"
    other = read_manifest(project / "door").application.build
    assert "made by another build" in error_of(built / "door", saved.replace(own.encode(), other.encode()))
    assert "stage2/model.onnx is from another build than this library" in error_of(project / "door", saved)
    same_files = shutil.copytree(built / "door", project / "same-files")
    (same_files / "onnxport.json").write_text((same_files / "onnxport.json").read_text().replace(own, other))
    assert "has other processing steps than this library" in error_of(same_files, saved)
    assert any("No threshold for a gallery" in each for each in read_manifest(project / "door").warnings)
    with pytest.raises(OnnxportError, match="made by another build"):
        onnxport.load(project / "door", gallery=program / "people.bin", match_threshold=0.5)


@pytest.mark.sweep
def test_the_c_program_of_a_classifier_passes_its_self_test_and_prints_the_class(project):
    pattern_model(project / "pattern.onnx", classes=True)
    (project / "names.txt").write_text("".join(f"kind{person}\n" for person in range(PEOPLE)))
    build(write_recipe(project, last='task = "classification"\nclasses = "names.txt"', data="verify = false"))
    folder = new_program(project / "door", "c")
    assert "The self-test passed." in make(folder, "selftest", "run", "library", with_onnxruntime())
    (folder / "libmodel.a").write_text("stale")
    make(folder, with_onnxruntime(), flags=PLAIN)
    assert (folder / "libmodel.a").read_bytes().startswith(b"!<arch>")
    Image.fromarray(picture_of([7], 3)[0]).save(folder / "one.ppm")
    place, best = run_c(folder, project / "door", "one.ppm").stdout.splitlines()[1:3]
    assert (place.split()[0], best.split()[0]) == ("#0", "kind7")


@pytest.mark.sweep
def test_a_product_links_the_gallery_with_cmake(built, program, tmp_path):
    driver = cmake_application(
        tmp_path, DRIVERS / "gallery.cpp", {"door": program}, f"-D{with_onnxruntime()}", "-DCMAKE_BUILD_TYPE=Debug"
    )
    assert run_c(tmp_path, built / "door", "people.bin", program=driver).stdout.splitlines() == [
        "unknown -1.00",
        "The embedding is all zeros, or is not finite.",
        "A name must have 1 to 127 bytes.",
        "The threshold must be above 0, and at most 1. To measure one, build with 60 or more labelled pictures.",
        "Ada 1.00",
        "removed 10",
        "/no/such/folder cannot be written: No such file or directory.",
        "Ada 1.00",
        "unknown 0.00",
    ]
    assert (tmp_path / "people.bin").stat().st_mode & 0o777 == 0o600
    listed = subprocess.check_output(["nm", "-g", "--defined-only", tmp_path / "build/door/libdoor.a"], text=True)
    assert [name for name in re.findall(r"^\w+ \w (\w+)$", listed, re.MULTILINE) if not name.startswith("door_")] == []
