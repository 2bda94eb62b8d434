"""Stands in for torchvision, which vLLM's multimodal models import and text never calls.

PyPI has no build of it for torch's CPU build.
"""

import sys
from unittest.mock import MagicMock

__version__ = "0.28.0"

for name in ("io", "ops", "transforms", "transforms.functional", "transforms.v2", "transforms.v2.functional"):
    sys.modules[f"torchvision.{name}"] = MagicMock()
