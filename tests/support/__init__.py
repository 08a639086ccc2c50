"""All that tests share. A test imports from here, and never from another test."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
