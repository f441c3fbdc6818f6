"""Installing the package from a wheel or from git, and its model index."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from mmengine import Config

from detr_plugins.families.zoo import load_zoo

from .support.dependencies import require_library
from .support.runs import ROOT, assert_no_warnings, make_run_config, run_process


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installation_outside_the_checkout_trains_a_built_in_config(source, shapes, tmp_path):
    require_library("build")
    source_directory = tmp_path / "source"
    environment = tmp_path / "env"
    for name in ("detr_plugins", "configs"):
        shutil.copytree(
            ROOT / name, source_directory / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in (
        "setup.cfg",
        "setup.py",
        "pyproject.toml",
        "README.md",
        "LICENSE",
        "model-index.yml",
    ):
        shutil.copy(ROOT / name, source_directory)
    if source == "wheel":
        # This builds an sdist first, and the wheel from that.
        run_process(sys.executable, "-m", "build", "--no-isolation", source_directory)
        package = next(source_directory.glob("dist/*.whl"))
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"],
        ):
            run_process("git", "-C", source_directory, *command)
        package = f"git+{source_directory.as_uri()}"
    # The new environment sees this one's packages, but not its .pth files, so not this checkout.
    run_process(sys.executable, "-m", "venv", "--without-pip", environment)
    site_packages = next(environment.glob("lib/*/site-packages"))
    (site_packages / "parent_environment.pth").write_text(sysconfig.get_path("purelib"))
    run_process(
        environment / "bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package,
    )
    sources = [*ROOT.glob("detr_plugins/**/*.py"), *ROOT.glob("detr_plugins/**/*.html")]
    assert all((site_packages / path.relative_to(ROOT)).is_file() for path in sources)
    assert (site_packages / "detr_plugins.pth").is_file()

    assert "facebook/detr-resnet-50" in (site_packages / "detr-plugins/model-index.yml").read_text()
    if source == "git":
        assert (
            "facebook/detr-resnet-50"
            in run_process(environment / "bin/detr-plugins", "models", cwd=tmp_path).stdout
        )
        return

    tiny_config = make_run_config("deformable_detr_r50", shapes, tmp_path)
    options = [
        f"model.{component}.{key}={value}".replace(" ", "")
        for component in ("backbone", "neck", "transformer")
        for key, value in tiny_config.model[component].items()
        if not isinstance(value, (dict, tuple))
    ]
    options += [
        "model.backbone.init_cfg=None",
        "train_dataloader.dataset.indices=1",
        "val_dataloader.dataset.indices=1",
    ]
    command = [
        environment / "bin/detr-plugins",
        "train",
        "deformable_detr_r50",
        "--data",
        shapes,
        "--epochs",
        "1",
        "--cfg-options",
        *options,
    ]
    assert_no_warnings(run_process(*command, cwd=tmp_path).stdout)
    assert (tmp_path / "work_dirs/deformable_detr_r50/best.pth").is_file()


@pytest.mark.slow
def test_mim_finds_the_published_weights(tmp_path):
    run_process("mim", "search", "detr-plugins", "--local", "--json", tmp_path / "models.json")
    model_index = json.loads((tmp_path / "models.json").read_text())
    assert model_index["weight"]["dino_r50"] == load_zoo()["dino_r50"].sources[0]
    config_path = Path(
        sysconfig.get_path("purelib"), "detr-plugins", model_index["config"]["dino_r50"]
    )
    # `mim download` reads the config from this path.
    assert Config.fromfile(config_path).model.transformer.num_queries == 900
