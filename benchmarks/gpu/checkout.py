"""Importing this makes the checkout's packages importable, so that nothing need be installed."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("", "kernels", "integrations", "tests")]
