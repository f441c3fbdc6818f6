import pytest

from detr_plugins.errors import InputError
from detr_plugins.leaderboard.entries import read_entries
from detr_plugins.leaderboard.training_spec import apply_setting, list_settings


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "- {weights: a}",
        "- {name: a}",
        "- {name: a, published_ap: 44.5}",
        "- {name: a, wieghts: b}",
        "- [",
        "- {name: no, weights: a}",
    ],
)
def test_invalid_model_list_is_rejected(text, tmp_path):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(InputError, match=r"m\.yaml"):
        read_entries(tmp_path / "m.yaml")


def read_entry(text, directory):
    (directory / "m.yaml").write_text(f"- {{name: a, {text}}}")
    (entry,) = read_entries(directory / "m.yaml")
    return entry


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("config: c", "need weights"),
        ("weights: w, seeds: [0, 1]", "need train"),
        ("config: c, train: null", "train must be a mapping"),
        ("train: {epoch: 1}", "meant to be 'epochs'"),
        ("train: {model.x: 1}", "train.options"),
        ("train: {options: 1}", "train.options must be a mapping"),
        ("train: {}, predictions: p", "cannot be combined"),
        ("train: {work_dir: w}", "work_dir cannot be set"),
        ("train: {options: {randomness: {seed: 1}}}", "use seeds"),
        ("train: {}, grid: {randomness.seed: [1, 2]}", "use seeds"),
        ("train: {device: 'cuda:1'}", "CUDA_VISIBLE_DEVICES"),
        ("train: {seed: 1}, seeds: [1]", "not both"),
        ("train: {}, seeds: 3", "seeds must be a list"),
        ("train: {}, seeds: [1, 1]", "distinct"),
        ("train: {}, seeds: []", "seeds must be a list"),
        ("train: {}, seeds: [-1]", "seeds must be a list"),
        ("train: {}, grid: {lr: 0.1}", "grid.lr must be a list"),
        ("train: {}, grid: {data: [a, b]}", "one validation split"),
        ("train: {}, grid: {options: [1]}", "must be a mapping"),
        ("train: {lr: 0.1}, grid: {lr: [0.2]}", "both train and grid"),
        ("config: c, train: {config: d}", "config is given twice"),
        ("train: {options: {experiment_name: 2026-01-01}}", "in quotes"),
    ],
)
def test_invalid_training_keys_are_rejected(text, message, tmp_path):
    with pytest.raises(InputError, match=f"m.yaml, model 1: .*{message}"):
        read_entry(text, tmp_path)


def test_grid_varies_arguments_and_config_keys(tmp_path):
    entry = read_entry(
        "config: c, train: {seed: 7, options: {a.b: 1e-2}}, grid: {lr: [1e-4, 2.0e-4], x.y: [1, z]}",
        tmp_path,
    )
    assert entry.get_seeds() == [7]
    arguments = entry.get_training_arguments()
    assert [apply_setting(arguments, setting) for setting in list_settings(entry.grid)] == [
        {"config": "c", "lr": lr, "options": {"a.b": 0.01, "x.y": value}}
        for lr in (0.0001, 0.0002)
        for value in (1, "z")
    ]


def test_training_paths_are_relative_to_the_list(tmp_path):
    for name in ("coco", "w.pth", "c.py"):
        (tmp_path / name).touch()
    entry = read_entry(
        "train: {config: c.py, data: coco}, grid: {weights: [w.pth, coco]}", tmp_path
    )
    assert entry.train == {"config": str(tmp_path / "c.py"), "data": str(tmp_path / "coco")}
    assert entry.grid == {"weights": [str(tmp_path / "w.pth"), "coco"]}
