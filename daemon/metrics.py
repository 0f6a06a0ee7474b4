"""Prometheus metrics. Label values come from fixed sets and the configured recipes, never from received messages."""

import math
from collections import Counter as Multiset
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from simref.core.result import UNKNOWN_CLASS, Result, Verdict
from simref.daemon.recipe_registry import ServedRecipes
from simref.journal.shadow_log import ShadowDifference

DURATION_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
SCORE_BUCKETS = (0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 2, 4, 8)
DRIFT_MEASURES = ("brightness", "noise", "sharpness", "score")
MAX_CLASS_LABELS = 100  # for each recipe name, over all its versions
OTHER_CLASSES_LABEL = "(other)"
SHADOW_OUTCOMES = ("same", "different", "skipped", "failed")
SHADOW_DIFFERENCE_KINDS = ("verdict", "gained", "lost", "reclassified")
KLARF_OUTCOMES = ("complete", "incomplete", "unlocated")


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def add_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"simref_{name}_total", description, labels, registry=registry)

        def add_histogram(name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"simref_{name}", description, labels, registry=registry, buckets=buckets)

        frames = add_counter("frames", "Frames by verdict, including missed frames.", "verdict")
        self._frames_by_verdict = {verdict: frames.labels(verdict) for verdict in get_args(Verdict)}
        self.frame_counts = dict.fromkeys(self._frames_by_verdict, 0)
        self._defects = add_counter("defects", "Defects found.", "recipe")
        self._class_defects = add_counter("class_defects", "Defects by class.", "recipe", "class")
        self._nuisances = add_counter("nuisances", "Detections of a nuisance class.", "recipe", "class")
        self._class_labels: dict[str, set[str]] = defaultdict(set)
        self.pixel_frames = add_counter("pixel_frames", "Frames that were selected for storage.", "outcome")
        self.shadow_frames = add_counter("shadow_frames", "Frames selected for a candidate.", "recipe", "outcome")
        self._shadow_differences = add_counter(
            "shadow_differences", "Verdicts and defects on which a candidate differs.", "recipe", "kind"
        )
        self.klarf_wafers = add_counter("klarf_wafers", "Wafers that ended, by the state of their KLARF.", "outcome")
        for outcome in KLARF_OUTCOMES:
            self.klarf_wafers.labels(outcome)
        self._unjournaled_results = add_counter("unjournaled_results", "Results published before they were stored.")
        self._drift_sum = add_counter(
            "drift", "Sum of a measure over frames; divide by simref_drift_samples_total.", "recipe", "measure"
        )
        self._drift_samples = add_counter("drift_samples", "Frames on which a measure was taken.", "recipe", "measure")
        self._scores = add_histogram("score", "Fused score; above 1 is defective.", SCORE_BUCKETS, "recipe")
        self._latency = add_histogram(
            "latency_seconds", "Time from a frame's receipt to its verdict.", DURATION_BUCKETS_S
        )
        stages = add_histogram("stage_seconds", "Time of one batch in a stage.", DURATION_BUCKETS_S, "stage")
        self._queue_stage, self._inspect_stage, self._journal_stage = (
            stages.labels(name) for name in ("queue", "inspect", "journal")
        )
        self._recipe_info = self.add_gauge(
            "recipe_info", "The recipes being served.", labels=("recipe", "sha256", "backend", "precision")
        )
        self.journal_bytes = self.add_gauge("journal_bytes", "Bytes in use in the journal.")
        self.last_reload_successful = self.add_gauge(
            "last_reload_successful", "0 if the last reload failed and left a previous recipe in service."
        )
        self.last_reload_successful.set(1)
        self.reloads = add_counter("reloads", "Finished reloads, successful or failed.")

    def add_gauge(
        self, name: str, description: str, get_value: Callable[[], float] | None = None, labels: Iterable[str] = ()
    ) -> Gauge:
        gauge = Gauge(f"simref_{name}", description, labels, registry=self.registry)
        if get_value:
            gauge.set_function(get_value)
        return gauge

    def set_served_recipes(self, served: ServedRecipes) -> None:
        """Also creates their counters, because rate() sees the first event only if its series starts at 0."""
        self._recipe_info.clear()
        for inspector in served.inspectors.values():
            recipe, backend = inspector.recipe, inspector.backend
            self._recipe_info.labels(recipe.name, recipe.sha256, backend.name, backend.precision).set(1)
            self._defects.labels(recipe.name)
            if recipe.manifest.classes:
                self._class_defects.labels(recipe.name, self._get_class_label(recipe.name, UNKNOWN_CLASS))
            for defect_class in recipe.manifest.classes:
                counter = self._nuisances if defect_class.nuisance else self._class_defects
                counter.labels(recipe.name, self._get_class_label(recipe.name, defect_class.name))
        for recipe_name in served.candidates:
            for outcome in SHADOW_OUTCOMES:
                self.shadow_frames.labels(recipe_name, outcome)
            for kind in SHADOW_DIFFERENCE_KINDS:
                self._shadow_differences.labels(recipe_name, kind)

    def _get_class_label(self, recipe_name: str, class_name: str) -> str:
        labels = self._class_labels[recipe_name]
        if len(labels) < MAX_CLASS_LABELS:
            labels.add(class_name)
        return class_name if class_name in labels else OTHER_CLASSES_LABEL

    def observe_shadow_difference(self, recipe_name: str, difference: ShadowDifference) -> None:
        verdict_count = int(difference.serving.verdict != difference.candidate.verdict)
        counts = verdict_count, len(difference.gained), len(difference.lost), len(difference.reclassified)
        for kind, count in zip(SHADOW_DIFFERENCE_KINDS, counts, strict=True):
            self._shadow_differences.labels(recipe_name, kind).inc(count)

    def observe_batch(self, queue_s: float, inspect_s: float) -> None:
        self._queue_stage.observe(queue_s)
        self._inspect_stage.observe(inspect_s)

    def observe_results(self, results: list[Result], journaled: bool, journal_s: float) -> None:
        self._journal_stage.observe(journal_s)
        if not journaled:
            self._unjournaled_results.inc(len(results))
        results_by_recipe = defaultdict(list)
        frame_counts: dict[str, int] = defaultdict(int)
        for result in results:
            frame_counts[result.verdict] += result.count or 1
            if result.latency_ms is not None:
                self._latency.observe(result.latency_ms / 1000)
            if result.recipe:
                results_by_recipe[result.recipe["name"]].append(result)
        for recipe_name, group in results_by_recipe.items():
            self._observe_recipe_results(recipe_name, group)
        for verdict, frame_count in frame_counts.items():
            self._frames_by_verdict[verdict].inc(frame_count)
            self.frame_counts[verdict] += frame_count

    def _observe_recipe_results(self, recipe_name: str, results: list[Result]) -> None:
        # Label look-up is slow, so it is done once per group of results.
        self._defects.labels(recipe_name).inc(sum(len(result.defects) for result in results))
        for counter, class_names in (
            (self._class_defects, [defect.class_name for result in results for defect in result.defects]),
            (self._nuisances, [nuisance.class_name for result in results for nuisance in result.nuisances]),
        ):
            for class_name, count in Multiset(filter(None, class_names)).items() if class_names else ():
                counter.labels(recipe_name, self._get_class_label(recipe_name, class_name)).inc(count)
        score_histogram = self._scores.labels(recipe_name)
        values_by_measure = defaultdict(list)
        for result in results:
            if result.score is not None:
                score_histogram.observe(max(result.score, 0))
                if result.verdict == "clean":  # a defective frame's score does not indicate drift
                    values_by_measure["score"].append(result.score)
            for measure, value in (result.imaging or {}).items():
                values_by_measure[measure].append(value)
        for measure in DRIFT_MEASURES:
            if finite_values := [max(value, 0) for value in values_by_measure[measure] if math.isfinite(value)]:
                self._drift_sum.labels(recipe_name, measure).inc(sum(finite_values))
                self._drift_samples.labels(recipe_name, measure).inc(len(finite_values))
