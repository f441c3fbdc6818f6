"""Making `Predictor` resize like the routes that use Pillow, for comparisons at rounding error."""

from detr_plugins.runtimes.preprocessing import resize_with_pillow
from detr_plugins.runtimes.torch_engine import TorchEngine


def use_pillow_resize(monkeypatch):
    """Affect every `Predictor` that is created from now on."""
    monkeypatch.setattr(TorchEngine, "resize_on_host", staticmethod(resize_with_pillow))
