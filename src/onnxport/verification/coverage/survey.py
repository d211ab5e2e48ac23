"""Measuring, steering and concluding, for two models that agreed on their samples."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from onnxport.core.arrays import distance, finite, rms
from onnxport.core.job import Job
from onnxport.core.manifest import Check, VerificationResult
from onnxport.core.messages import log, some_of
from onnxport.core.model import Model, ModelKind
from onnxport.core.records import Coverage, Share
from onnxport.core.running import Candidate, Run, Sample
from onnxport.core.target import Artifacts
from onnxport.core.traversal import all_nodes
from onnxport.data.cache import TensorCache
from onnxport.data.points import grid_step
from onnxport.errors import RunError
from onnxport.formats.onnx import read_onnx
from onnxport.passes.constants import tensor_of
from onnxport.precision import Precision
from onnxport.processing import Array, Tensors
from onnxport.verification.checks import Verifier
from onnxport.verification.coverage.probes import Reach, open_probe
from onnxport.verification.coverage.sites import Bound, Branch, Edit, Site, Table, edited_weights
from onnxport.verification.coverage.steering import Steering
from onnxport.verification.coverage.structure import ModelSites, Structure
from onnxport.verification.criteria import Acceptance
from onnxport.verification.reference import Expected, with_more_samples

_SAMPLES_FOR_COVERAGE = 32
_MAX_CLIMBS = 12
_MAX_NAMES = 20
_LARGE_BYTES, _LARGE_NODES = 1 << 27, 3000
"""Activations are measured in a second copy of the whole model. Beyond these sizes, that costs too much."""
_NOTE = "onnxport made these inputs to reach parts of the graph that the others did not."


@dataclass(frozen=True)
class GraphPair:
    """The two graphs behind a check."""

    source: Model
    candidate: Callable[[], Model]
    """Gives the candidate's graph. It is only called where there is something to compare."""
    is_export: bool = True
    """An export may move a clip into a processing step, so one that is missing from the graph is not lost."""

    @classmethod
    def of_export(cls, source: Model, artifacts: Artifacts, folder: Path, rewritten: Model) -> Self:
        """Pair the source with the written ONNX file, or else with `rewritten`, the graph that was built from.

        This is for a build that changes the graph again.
        """
        file = folder / artifacts.main_file
        is_one_file = len(artifacts.program.order) == 1
        if file.suffix != ".onnx" or not is_one_file or any(each.is_compiled for each in artifacts.candidates):
            return cls(source, lambda: rewritten)
        interface = artifacts.program.networks[artifacts.main_file]
        return cls(source, lambda: Model.of(read_onnx(file).model, interface.inputs, interface.outputs))


def add_coverage(
    verification: VerificationResult, pair: GraphPair, verifier: Verifier, candidates: Sequence[Candidate], job: Job
) -> None:
    """Measure what the samples reached, check steered inputs for the rest, and update `verification`.

    `candidates` are those that can still be run, on the steered inputs.
    """
    has_failed = verification.verdict == "failed"
    if has_failed:  # The source may not even have run.
        return
    part = pair.source.graph_part
    expected = next((each for each in verifier.expected if each.reference.part == part and each.outputs), None)
    checks = [check for check in verification.checks if check.subject == part and check.decisive and check.outputs]
    is_one_graph = pair.source.kind == ModelKind.DENSE and pair.source.is_one_graph
    # The tables of a sparse network in standard operators find neighbours, and its other forms have none.
    is_sparse = grid_step(pair.source.inputs) is not None
    if not expected or not checks or not is_one_graph or is_sparse:
        return
    survey = _Survey(pair, checks, expected, verifier.acceptance, job)
    runnable = [each for each in verifier.with_steps(candidates) if each.part == part]
    runnable = [each for each in runnable if verifier.acceptance.must_agree(each)]
    # A threshold is a promise about real inputs.
    runnable = [each for each in runnable if not verifier.acceptance.threshold_for(each.precision)]
    if runnable and (steered := survey.steer(runnable[0])):
        more = with_more_samples(expected, steered, TensorCache(job.scratch), verifier.acceptance.tolerance, job)
        names = {sample.name for sample in steered}
        _check_again(verification, verifier, runnable, more, names)
        survey.add_steered([sample for sample in more.samples if sample.name in names], runnable)
        if verification.verdict == "failed":  # The search for the cause needs the input that showed it.
            verifier.expected = [more if each is expected else each for each in verifier.expected]
    survey.conclude(verification)


def _check_again(
    verification: VerificationResult, verifier: Verifier, candidates: list[Candidate], more: Expected, steered: set[str]
) -> None:
    """Check the candidates on `more`, which holds the samples named in `steered`, and add those checks."""
    shown = len(verifier.results)
    for candidate in candidates:
        if any(
            each.name in steered and (candidate.precision is Precision.FP32 or not each.extreme)
            for each in more.samples
        ):
            check = verifier.check(replace(candidate, note=_NOTE), more)
            if check.verdict == "failed":
                verification.take_worse_verdict(VerificationResult(verdict="failed", reason=check.reason))
            if check.verdict != "inconclusive":  # Whether the outputs vary is for the whole set of samples to say.
                verification.checks.append(check)
    verifier.results[shown:] = [result for result in verifier.results[shown:] if result.failed]


class _Survey:
    """The coverage of one comparison: what was reached, and what differs among the rest."""

    def __init__(
        self, pair: GraphPair, checks: list[Check], expected: Expected, acceptance: Acceptance, job: Job
    ) -> None:
        self._acceptance = acceptance
        self._pair = pair
        self._job = job
        self._source = ModelSites(pair.source)
        self._reach = Reach()
        precisions = {check.precision for check in checks}
        self._is_quantised = any(precision.is_quantized for precision in precisions)
        self._structure = Structure(self._source, pair.candidate, job, precisions, is_export=pair.is_export)
        compared = {name for check in checks for name in check.samples}
        self._samples = [sample for sample in expected.samples if sample.name in compared]
        self._steered: list[Sample] = []
        self._counts_bounds = not _is_large(self._source.model)
        self._reference = expected.reference.runner
        self._tolerance = checks[0].limits.relative_l2
        self._idle: list[Edit] = []
        self._lost: list[Bound] = []
        self._gained: list[Bound] = []
        if self._may_differ_in_bounds():
            self._lost, self._gained = self._structure.changed_bounds()
        self._sites: list[Site] = [*self._source.branches, *self._source.tables]
        self._sites += self._source.bounds if self._counts_bounds else self._lost
        self._is_measured = self._measure(self._samples)

    def _may_differ_in_bounds(self) -> bool:
        if self._is_quantised:  # A quantiser folds clips into its ranges.
            return False
        if not self._pair.is_export:
            return True
        return bool(self._counts_bounds and self._source.bounds) and not self._structure.has_other_activations()

    def _has_gaps(self) -> bool:
        unproven = (self._unproven_rows(table).any() for table in self._source.tables if not self._is_quantised)
        return bool(self._lost or self._gained or self._unrun()) or any(unproven)

    def _measure(self, samples: Sequence[Sample]) -> bool:
        """Add the readings of these samples. Return False if the probe cannot be loaded."""
        gained = list[Site](self._gained)
        for sites in (self._sites, gained):
            if not sites:
                continue
            log.info("Measuring which parts of the graph the inputs reach")
            try:
                with open_probe(self._model_with(sites[0]).model, sites, self._job) as probe:
                    for number, sample in enumerate(samples):
                        is_done = all(map(self._reach.covers, sites)) and not (self._lost or gained)
                        if is_done or (number == _SAMPLES_FOR_COVERAGE and not self._has_gaps()):
                            break
                        self._reach.add(probe(sample.values))
            except RunError as error:
                self._job.warn(f"The coverage of the graph was not measured. {error.message}")
                return False
        return True

    def _model_with(self, site: Site) -> ModelSites:
        return self._structure.candidate if site in self._gained else self._source

    def _unrun(self) -> list[Branch]:
        return [branch for branch in self._source.branches if not self._reach.covers(branch)]

    def _unproven_rows(self, table: Table) -> Array:
        """Return for each row whether no sample read it, and the candidate may hold other values in it."""
        unread = ~self._reach.rows_read(table)
        return unread & self._structure.changed_rows(table) if unread.any() else unread

    def steer(self, candidate: Candidate) -> list[Sample]:
        """Search for inputs that reach every branch that did not run, and the rows, bounds and weights that differ."""
        found: list[Sample] = []
        with suppress(RunError):
            if self._is_measured:
                for sample in self._search():  # One by one, so that an error keeps those that were found.
                    found.append(sample)
            found += self._search_apart(candidate)
        return list({sample.name: sample for sample in found}.values())

    def _search(self) -> Iterator[Sample]:
        model = self._source.model
        job = self._job
        if unrun := self._unrun():
            with open_probe(model, unrun, job) as probe:
                yield from Steering(model, self._samples).to_branches(unrun, probe)
        for table in self._source.tables:
            if (wanted := self._unproven_rows(table)).any():
                with open_probe(model, [table], job) as probe:
                    yield from Steering(model, self._samples).to_rows(table, wanted, probe)
        bounds = [bound for bound in (*self._lost, *self._gained) if self._is_worth_a_climb(bound)]
        for bound in islice(bounds, _MAX_CLIMBS):
            log.info("Looking for an input that reaches %s", bound)
            with open_probe(self._model_with(bound).model, [bound], job) as probe:
                yield from Steering(model, self._samples).past(bound, probe)

    def _is_worth_a_climb(self, bound: Bound) -> bool:
        """Whether the bound's node ran, and its values were not well on both sides."""
        low, high = self._reach.extremes(bound)
        return low <= high and min(high - bound.at, bound.at - low) <= abs(bound.at) / 4

    def _search_apart(self, candidate: Candidate) -> list[Sample]:
        """Search for the input on which the models differ most, if their weights or bounds differ.

        A channel that no input switches on hides its weights, as a branch does.
        """
        model = self._source.model
        reference = self._reference
        if (
            self._pair.is_export
            or candidate.precision is not Precision.FP32
            or not self._counts_bounds
            or reference is None
        ):
            return []
        unrun = {node for branch in self._unrun() if branch.body is not None for node in all_nodes(branch.body)}
        steered_nodes = unrun.union(table.node for table in self._source.tables)
        edits = edited_weights(model.onnx.graph, self._structure.candidate.model.onnx.graph)
        edits = [edit for edit in edits if edit.node not in steered_nodes]
        bounds = [bound for bound in (*self._lost, *self._gained) if bound.node not in steered_nodes]
        if not edits and not any(map(self._structure.has_lost_or_gained, bounds)):
            return []
        log.info("Looking for the input on which the models differ most")
        with reference.open() as run_source, candidate.runner.open() as run_candidate:
            steering = Steering(model, self._samples)
            sample, largest = steering.apart(partial(_difference, run_source, run_candidate), 10 * self._tolerance)
        # Changes in two nodes may cancel out, as when a channel is scaled up in one and down in the next.
        if largest <= 0:
            self._idle = [edit for edit in edits if edit.spares_a_tap or (edit.is_partial and len(edits) == 1)]
        return [sample] if largest > self._tolerance else []

    def add_steered(self, steered: list[Sample], candidates: list[Candidate]) -> None:
        """Add the readings of the steered samples that the candidates were checked on."""
        in_full = all(candidate.precision is Precision.FP32 for candidate in candidates)
        self._steered = [sample for sample in steered if in_full or not sample.extreme]
        self._measure(self._steered)

    def conclude(self, verification: VerificationResult) -> None:
        """Set `verification.coverage`. A difference that no input reached makes the verdict `inconclusive`."""
        source = self._source
        reach = self._reach
        if not (self._sites or self._gained or self._idle):
            return
        coverage = Coverage(steered_samples=len(self._steered))
        if self._is_measured:
            coverage.branches = _share([reach.covers(branch) for branch in source.branches])
            coverage.activations = _share([reach.covers(bound) for bound in source.bounds if self._counts_bounds])
            rows = [reach.rows_read(table) for table in source.tables]
            if rows:
                coverage.table_rows = Share(reached=sum(int(each.sum()) for each in rows), total=sum(map(len, rows)))
        verification.coverage = coverage
        if verification.verdict == "failed":
            return
        same = self._structure.same_branches(self._unrun())
        branches = [branch for branch in same if not same[branch]]
        tables = {table: int(self._unproven_rows(table).sum()) for table in source.tables if not reach.covers(table)}
        bounds = [
            bound
            for bound in (*self._lost, *self._gained)
            if not self._pair.is_export
            and not reach.shows_no_effect(bound)
            and self._structure.has_lost_or_gained(bound)
        ]
        rows_text = [f"{count:,} of the rows of {table}" for table, count in tables.items() if count]
        bounds_text = [*map(str, bounds)]
        unproven = [*map(str, branches), *map(str, self._idle)]
        unchanged = [*filter(same.get, same), *(table for table, count in tables.items() if not count)]
        coverage.unchanged = [str(site) for site in unchanged[:_MAX_NAMES]]
        coverage.unproven = [*unproven, *bounds_text, *rows_text][:_MAX_NAMES]
        if self._is_quantised and rows_text:
            self._job.warn(f"No sample read {some_of(rows_text)}, so the threshold says nothing about those.")
        else:
            unproven += rows_text
        if self._job.data.samples and bounds:
            self._job.warn(
                f"Only one model has {some_of(bounds_text)}, and no input like the samples showed its effect."
            )
        else:
            unproven += bounds_text
        if unproven:
            if (branches or self._idle) and self._acceptance.has_shape:
                remedy = "Give inputs that do with --samples, or other sizes with --shape."
            else:
                remedy = "Give inputs that do with --samples."
            reason = f"The two models differ in {some_of(unproven)}, and no input showed the effect. {remedy}"
            verification.take_worse_verdict(VerificationResult(verdict="inconclusive", reason=reason))


def _difference(run_source: Run, run_candidate: Run, values: Tensors) -> float:
    """Return the largest relative L2 error of any output for these inputs."""
    try:
        expected = run_source(values)
        actual = run_candidate(values)
    except RunError:
        return -math.inf
    pairs = [(expected[name], actual[name]) for name in expected.keys() & actual.keys()]
    numbers = [(one, other) for one, other in pairs if one.shape == other.shape and one.dtype.kind in "fiub"]
    return max((rms(distance(one, other)) / (rms(finite(one)) or 1) for one, other in numbers), default=0)


def _share(reached: list[bool]) -> Share | None:
    return Share(reached=sum(reached), total=len(reached)) if reached else None


def _is_large(model: Model) -> bool:
    nodes = list(all_nodes(model.onnx.graph))
    if len(nodes) > _LARGE_NODES:
        return True
    weights = map(tensor_of, {value for node in nodes for value in node.inputs})
    return sum(each.nbytes for each in weights if each is not None) > _LARGE_BYTES
