"""Loading timm models, whose pretrained weights come from the Hugging Face Hub."""

from typing import Any

import timm
from huggingface_hub import constants

# The hub's HTTP client passes its timeouts to epoll, which takes 32-bit milliseconds (24.8 days).
_MAX_TIMEOUT_S = 24 * 60 * 60


def create_timm_model(name: str, **options: Any) -> Any:
    """Call `timm.create_model` with the `HF_HUB_*_TIMEOUT` settings capped at one day."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)
    return timm.create_model(name, **options)
