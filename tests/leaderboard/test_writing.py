import csv
import html
import os
import re
import shutil
import subprocess

import pytest

from detr_plugins.errors import InputError
from detr_plugins.leaderboard.ranking import rank_rows
from detr_plugins.leaderboard.writing import check_output_paths, write_leaderboard

MARKUP = '</td><script>document.title="x"</script> \\input{a} 50% & $_#^~ [b]--c'
PROTOCOL = {
    "data": {"file": "a\n\\input{b}.json", "images": 9, "fingerprint": "0" * 64},
    "precision": "fp32",
    "hardware": "a CPU",
    "versions": {},
    "resamples": 1,
    "throughput_batch": 8,
}


def make_row(name, ap, **values):
    return {"name": name, "AP": ap, "resampled_AP": [ap], "AP_by_class": {MARKUP: ap}, **values}


def make_rows():
    run = {
        "seed": 0,
        "settings": {"=key": MARKUP},
        "chosen": True,
        "validation_curve": [[1, 0.1], [2, 0.2]],
    }
    training = {
        "seed_count": 3,
        "AP_std": 0.02,
        "training_seconds": 3725,
        "training_images_per_second": 12.34,
        "grid": {"=key": [MARKUP]},
        "setting": {"=key": MARKUP},
        "runs": [run],
    }
    return rank_rows(
        [
            make_row(MARKUP, 0.5, latency_ms=100, **training),
            make_row("untimed", 0.4),
            make_row("fast", 0.3, latency_ms=9),
            make_row("medium", 0.2, latency_ms=20),
            {"name": "failed", "error": MARKUP},
        ]
    )


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaderboard")
    write_leaderboard(make_rows(), PROTOCOL, directory)
    return directory


def test_latex_table_escapes_text_and_shows_the_deviation(output_directory):
    lines = (output_directory / "leaderboard.tex").read_text().splitlines()
    assert lines[1].startswith("% a ")
    assert lines[2] == r"\begin{tabular}{lrrrrr}"
    assert lines[6] == (
        r"\textless{}/td\textgreater{}\textless{}script\textgreater{}document.title="
        r"\texttt{\char34}x\texttt{\char34}\textless{}/script\textgreater{} "
        r"\textbackslash{}input\{a\} 50\% \& \$\_\#\textasciicircum{}\textasciitilde{} {[}b{]}-{}-{}c"
        r" & 0.500 $\pm$ 0.020 & 3 & 1:02:05 & 12.3 & 100.0 \\"
    )
    assert lines[9:] == [r"medium & 0.200 &  &  &  & 20.0 \\", r"\bottomrule", r"\end{tabular}"]


def test_csv_appends_its_new_columns_and_quotes_formulas(output_directory):
    with (output_directory / "leaderboard.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    assert list(row)[:5] == ["rank", "name", "AP", "p_value", "AP50"]
    assert list(row)[20:25] == ["AP_low", "AP_high", "mask_AP", "mask_AP50", "PQ"]
    assert row["setting"] == f"'=key={MARKUP}"
    assert row["training_seconds"] == "3725"


def test_page_escapes_text_and_embeds_everything(output_directory):
    page = (output_directory / "leaderboard.html").read_text()
    assert page.count("<script") == 1
    assert MARKUP in html.unescape(page)
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2


def test_only_earlier_outputs_are_replaced(output_directory, tmp_path):
    check_output_paths(output_directory, [])
    for path in output_directory.iterdir():
        (tmp_path / path.name).write_text("written by the user")
        with pytest.raises(InputError, match="exists already"):
            check_output_paths(tmp_path, [])
        (tmp_path / path.name).unlink()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_click_sorts_numbers_with_empty_cells_last(output_directory, tmp_path):
    clicks = """<script>
    const button = [...document.querySelectorAll("button")].find(b => b.textContent == "Latency, ms");
    const readRanks = () => [...ranking.tBodies[0].rows].map(row => row.cells[0].textContent).join();
    for (const _ of [1, 2]) { button.click(); document.title += " " + readRanks(); }
    </script>"""
    page_path = tmp_path / "page.html"
    page_path.write_text((output_directory / "leaderboard.html").read_text() + clicks)
    flags = [
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command = ["chromium", *flags, "--dump-dom", page_path.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "<title>Leaderboard 3,4,1,2, 1,4,3,2,</title>" in result.stdout
