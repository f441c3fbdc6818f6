from pathlib import Path

import numpy as np

from detr_plugins.visualization import fonts
from detr_plugins.visualization.drawing import draw_boxes
from detr_plugins.visualization.plots import plot_bars


def test_names_without_a_font_render_distinctly(monkeypatch, tmp_path):
    monkeypatch.setattr(fonts, "_find_font", lambda characters: None)
    gray = np.full((200, 300, 3), 128, np.uint8)
    images = set()
    plots = set()
    for name in "猫狗":
        images.add(draw_boxes(gray, np.array([[50.0, 50, 200, 150]]), [0], [name]).tobytes())
        plot_bars({name: 0.5}, "AP", tmp_path / "plot.png")
        plots.add((tmp_path / "plot.png").read_bytes())
    assert len(images) == len(plots) == 2


def test_system_font_with_the_characters_is_selected(monkeypatch):
    stix_path = str(Path(fonts.DEFAULT_FONT).with_name("STIXGeneral.ttf"))
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: [stix_path])
    assert fonts.resolve_text_and_font("\U0001d4a2") == ("\U0001d4a2", stix_path)
