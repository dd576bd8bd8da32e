"""The charts for people. TensorBoard colours by folder, so each named line has a folder of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cm6.dashboard.coverage import Coverage
from cm6.dashboard.tags import as_code
from cm6.types import Scalars, Scores

OVERVIEW, SEEN, BY_DATA = "1 Overview", "2 Data seen", "3 Loss by data"  # TensorBoard lists the sections by name.

Line = tuple[str, ...]  # the names of its folders


@dataclass(frozen=True)
class Chart:
    section: str
    title: str
    description: str

    @property
    def tag(self) -> str:
        return f"{self.section}/{self.title}"


Point = tuple[Chart, Line, float]

_BY_TIMES = Chart(
    OVERVIEW, "samples by times seen", "The share of all training samples that have been trained on so often by now."
)


def _overall(measure: str) -> Chart:
    about = f"The {as_code(measure)} in training, before the model learned from each sample, and on the validation set."
    return Chart(OVERVIEW, measure, about + " If validation gets worse while training gets better, it is overfitting.")


def _of_groups(axis: str) -> tuple[Chart, Chart, Chart]:
    each = f"For each {as_code(axis)}:"
    return (
        Chart(SEEN, f"{axis}: epochs", f"{each} how often one of its samples has been trained on, on average."),
        Chart(SEEN, f"{axis}: share seen", f"{each} the share of its samples that have been trained on at all."),
        Chart(SEEN, f"{axis}: share of recent steps", f"{each} its share of the samples since the last report."),
    )


def _by_group(measure: str, axis: str) -> Chart:
    about = f"For each {as_code(axis)}: the mean {as_code(measure)} of its training samples since the last report."
    return Chart(BY_DATA, f"{measure} by {axis}", about)


def _by_part(group: str, measure: str) -> Chart:
    of = "parts of the validation set" if group == "validation" else "fixed sets of training samples"
    return Chart(BY_DATA, f"{group} {measure}", f"The {as_code(measure)} on {of}.")


def planned(measures: Sequence[str], coverage: Coverage, scored_parts: Sequence[str]) -> list[Chart]:
    """Those that a run is known to fill. `scored_parts` has `validation` or `probe`, if the run has such parts."""
    charts = [*map(_overall, measures), _BY_TIMES]
    charts += [chart for axis in coverage.by_grouping for chart in _of_groups(axis)]
    charts += [_by_group(measure, axis) for measure in measures for axis in coverage.by_grouping]
    return charts + [_by_part(group, measure) for group in scored_parts for measure in measures]


def training_points(means: Scalars, slices: Scalars, coverage: Coverage) -> Iterator[Point]:
    """`slices` has the tags of `slice_scalars`."""
    yield from ((_overall(measure), ("training",), mean) for measure, mean in means.items())
    (shares,) = coverage.whole.shares().values()
    yield from ((_BY_TIMES, ("seen", band), share) for band, share in zip(coverage.bands.names, shares, strict=True))
    for axis, tally in coverage.by_grouping.items():
        charts, by_measure = _of_groups(axis), {measure: _by_group(measure, axis) for measure in means}
        recent = tally.latest / max(1, tally.latest.sum())
        for group in tally.sizes.nonzero()[0].tolist():
            line, size = (axis, name := tally.names[group]), tally.sizes[group]
            values = tally.exposures[group] / size, 1 - tally.samples[group, 0] / size, recent[group]
            yield from ((chart, line, value) for chart, value in zip(charts, values, strict=True))
            tags = {chart: f"{measure}/{axis}_{name}" for measure, chart in by_measure.items()}
            yield from ((chart, line, slices[tag]) for chart, tag in tags.items() if tag in slices)


def score_points(group: str, scores: Scores) -> Iterator[Point]:
    for part, score in scores.items():
        for measure, value in score.items():
            if measure != "states" and part == "all":
                yield _overall(measure), (group,), value
            elif measure != "states":
                yield _by_part(group, measure), (group, part.replace("_", " ")), value
