import csv
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.verdict import study_figures
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.benchmarks.verdict.study_report import build_study_report
from pzbench.benchmarks.verdict.text_summary import format_verdict_sentence
from pzbench.common.metrics.curves import RedshiftCounts, RedshiftMap, compute_roc_curve
from pzbench.common.metrics.outlier_criteria import OutlierCriteria
from pzbench.common.report import markup
from pzbench.common.report.figures import get_series_style
from pzbench.common.report.formatting import build_table
from pzbench.common.spec_files import override_spec

MARKUP_TEXT = '=<script>x</script> $a_b$ | 50% \\input{x} [l](u) _e_ "q"'


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_a_report_starts_with_the_verdict_and_is_self_contained(pzbench, make_paired_study):
    directory = make_paired_study()
    lead = pzbench("report", directory).strip()
    assert lead.startswith("Over 8 seeds each on mock (simulated), a and b give equivalent results")
    html = (directory / "report/report.html").read_text()
    heading = re.search('<body>\n<h1>(.*)</h1>\n<p class="lead">(.*)</p>', html).groups()
    assert heading == ("2 frameworks on mock (simulated): equivalent", lead)
    links = [
        value
        for _, attributes in ParsedPage(html).tags
        for name, value in attributes.items()
        if name in ("src", "href")
    ]
    assert all(link.startswith("data:") for link in links)
    figure_names = {file.stem for file in directory.glob("report/figures/*.png")}
    assert figure_names == {"differences", "seeds", "curves", "redshifts", "flags", "roc", "time"}
    assert html.count("<img") == len(figure_names)

    with (directory / "report/tables/spread.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["metric"] == "co_flagged")
    values = [run.metrics["co_flagged"] for run in StudyDirectory(directory).read_runs()[:8]]
    expected = np.mean(values), np.std(values, ddof=1), min(values), max(values)
    cells = [float(row[name]) for name in ("mean", "sd", "lowest", "highest")]
    assert cells == pytest.approx(expected)


@pytest.mark.parametrize(
    ("shift", "seeds", "words"),
    [
        (0.05, 8, "give different results: 1 of 5 differences lies beyond its margin (ROC AUC)."),
        (0, 3, "it is undecided whether a and b agree"),
    ],
)
def test_the_sentence_follows_the_verdict(make_paired_study, shift, seeds, words):
    directory = make_paired_study(
        lambda run: {"metrics": run.metrics | {"auc": run.metrics["auc"] - shift}}, seeds
    )
    assert words in format_verdict_sentence(compare_studies(directory))


def test_the_sentence_names_native_defaults(make_paired_study):
    result = compare_studies(make_paired_study())
    study = result.studies[0]
    native = study.model_copy(
        update={"spec": override_spec(study.spec, {"native.initializer": True})}
    )
    sentence = format_verdict_sentence(replace(result, studies=[native]))
    assert "(simulated), with their own initialisers, a and b give" in sentence


def test_differences_are_drawn_in_margins(make_paired_study):
    directory = make_paired_study(
        lambda run: {"metrics": run.metrics | {"auc": run.metrics["auc"] - 0.02}}
    )
    (error_bars,) = (
        study_figures.plot_differences(compare_studies(directory).pairs).axes[0].containers
    )
    assert error_bars.lines[0].get_xdata(orig=False) == pytest.approx([0, 0, 0, 2, 0])


@pytest.mark.parametrize("seeds", [1, 2])
def test_failed_seeds_are_reported(make_paired_study, tmp_path, seeds):
    failed = {"failure": "it diverged", "counts": {}, "detail": None}
    directory = make_paired_study(
        lambda run: failed | {"metrics": dict.fromkeys(run.metrics)}, seeds
    )
    build_study_report(directory).write(tmp_path / "out")
    assert f"{seeds} of {seeds} b seeds failed" in (tmp_path / "out/report.md").read_text()


def test_failures_are_in_the_first_sentence_and_stale_figures_are_removed(finished_study, tmp_path):
    build_study_report(finished_study).write(output_directory := tmp_path / "out")
    (output_directory / "figures/custom.png").touch()
    run = StudyDirectory(finished_study).read_runs()[0]
    failed = {"failure": "it diverged", "metrics": dict.fromkeys(run.metrics), "detail": None}
    StudyDirectory(tmp_path).add_runs([run.model_copy(update=failed)])
    report = build_study_report(tmp_path)
    report.write(output_directory)
    assert report.lead.endswith("no verdict yet; 1 of 1 NumPy seeds failed, as it diverged.")
    assert [file.name for file in output_directory.glob("figures/*")] == ["custom.png"]


def test_a_catalogs_name_stays_text(finished_study, tmp_path):
    runs = StudyDirectory(finished_study).read_runs()[:2]
    study = runs[0].study.model_copy(update={"catalog": MARKUP_TEXT})
    StudyDirectory(tmp_path).add_runs(run.model_copy(update={"study": study}) for run in runs)
    build_study_report(tmp_path).write(tmp_path)
    page = ParsedPage((tmp_path / "report.html").read_text())
    assert MARKUP_TEXT in page.text
    assert "script" not in [tag for tag, _ in page.tags]
    with (tmp_path / "tables/settings.csv").open() as file:
        assert ["catalog", f"'{MARKUP_TEXT}"] in list(csv.reader(file))
    latex = (tmp_path / "tables/settings.tex").read_text()
    assert r"\$a\_b\$ \textbar{} 50\% \textbackslash{}input\{x\}" in latex
    markdown = (tmp_path / "report.md").read_text()
    assert r"=\<script>x\</script> \$a_b\$ \| 50% \\input{x} \[l](u) \_e\_" in markdown


def test_tables_keep_their_digits():
    example_table = build_table(["name", "value"], [["z >= 2", "+0.10"], ["short"]])
    assert markup.render_markdown(example_table).splitlines()[2] == "| z >= 2 |   +0.10 |"
    assert r"z \ensuremath{\geq} 2 &   +0.10 \\" in markup.render_latex(example_table, "x")


def test_a_floor_must_be_the_same_study_nudged(pzbench, run_study, finished_study, tmp_path):
    assert "nothing is nudged" in pzbench(
        "report", finished_study, "--floor", finished_study, code=2
    )
    run_study(tmp_path, "--set", "nudge=true")
    assert "no noise floor" in pzbench("report", tmp_path, "--floor", finished_study, code=2)
    report = build_study_report(finished_study, floor_path=tmp_path)
    legend = report.sections["The verdict"]["differences"].figure.legends[0]
    assert [text.get_text() for text in legend.texts] == ["NumPy - itself, nudged"]
    baseline, nudged = (
        StudyDirectory(directory).read_runs()[0].hashes for directory in (finished_study, tmp_path)
    )
    assert {key for key in baseline if baseline[key] != nudged[key]} == {
        "regressor_weights",
        "classifier_weights",
    }


def test_first_seed_starts_other_seeds_in_another_study(run_study, finished_study, tmp_path):
    run_study(tmp_path, "--set", "first_seed=7")
    later, earlier = (
        StudyDirectory(directory).read_runs() for directory in (tmp_path, finished_study)
    )
    assert [record.seed for record in later] == [7, 8]
    assert later[0].metrics == earlier[7].metrics
    assert later[0].study.id != earlier[7].study.id


def test_a_records_detail_agrees_with_its_counts(finished_study):
    first, second = StudyDirectory(finished_study).read_runs()[:2]
    detail, counts = first.detail, first.counts
    for name in "co", "co_flagged", "no", "no_flagged":
        assert sum(getattr(detail.by_redshift, name)) == counts[name]
    assert detail.by_threshold[0.5] == (counts["co_flagged"], counts["no_flagged"])
    assert np.sum(detail.redshift_map.counts) == counts["galaxies"]
    assert second.detail.redshift_map is None


def test_curves_of_known_galaxies():
    redshift = np.array([0.1] * 100 + [2.0, 2.0, 3.9, 3.9])
    z_phot = np.array([0.1] * 100 + [0.2, 0.2, 9.0, 0.2])
    score = np.array([*range(100), 200, 98.5, 98, -1])
    curve = compute_roc_curve(OutlierCriteria(), z_phot, redshift, score)
    assert [curve[fraction] for fraction in (0.005, 0.01, 0.02, 0.5)] == [0.25, 0.5, 0.75, 0.75]
    assert compute_roc_curve(OutlierCriteria(), redshift, redshift, score) == {}
    counts = RedshiftCounts.from_flags(OutlierCriteria(), z_phot, redshift, score > 98)
    assert (counts.no_flagged[0], counts.co_flagged[6], counts.co[8]) == (1, 2, 2)
    redshift_map = RedshiftMap.from_redshifts(z_phot, redshift)
    assert (redshift_map.highest, redshift_map.counts[10][1], redshift_map.counts[20][47]) == (
        9,
        2,
        1,
    )


def test_two_studies_share_a_report(pzbench, run_study, finished_study, tmp_path):
    run_study(
        tmp_path / "a", "--set", "classifier.threshold=0.99", "--set", "scaling=minmax", seeds=5
    )
    lead = pzbench("report", tmp_path / "a", finished_study)
    assert lead.startswith(
        "Over 5 to 8 seeds each on mock (simulated), NumPy (scaling=minmax, classifier.thr"
    )
    output_directory = tmp_path / f"a/report-against-{finished_study.name}"
    assert (
        "<h1>Comparison by scaling and classifier.threshold on mock (simulated): different</h1>"
        in (output_directory / "report.html").read_text()
    )
    with (output_directory / "tables/settings.csv").open() as file:
        assert ["classifier.threshold", "0.99", "0.5"] in list(csv.reader(file))
    assert "threshold=0.5" in (output_directory / "tables/time_to_target.md").read_text()


@pytest.mark.parametrize(
    "names",
    [
        ["PyTorch", "TensorFlow", "JAX", "custom"],
        ["TensorFlow", "custom"],
        ["PyTorch", "TensorFlow", "JAX", "NumPy", "custom", "other"],
        [f"JAX (split_seed={split})" for split in range(8)],
    ],
)
def test_every_series_has_its_own_colour_and_line(names):
    styles = [get_series_style(name, names) for name in names]
    for key in "color", "linestyle":
        assert len({style[key] for style in styles}) == len(names)
