"""mmengine keeps no record of --cfg-options, and substitutes variables before it applies them."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from mmengine import Config


def install_config_hooks(
    on_created: Callable[[Config], None], on_merged: Callable[[Config, dict], None]
) -> None:
    """Call `on_created` after every `Config.__init__`, and `on_merged` after `merge_from_dict`."""
    original_init = Config.__init__
    original_merge = Config.merge_from_dict

    @wraps(original_init)
    def init_with_hook(config: Config, *args: Any, **kwargs: Any) -> None:
        original_init(config, *args, **kwargs)
        on_created(config)

    @wraps(original_merge)
    def merge_with_hook(config: Config, options: dict, *args: Any, **kwargs: Any) -> None:
        original_merge(config, options, *args, **kwargs)
        on_merged(config, options)

    Config.__init__ = init_with_hook  # type: ignore[method-assign,assignment]
    Config.merge_from_dict = merge_with_hook  # type: ignore[method-assign,assignment]
