"""The programs behind `make variants`, `make sanitize` and `make same`."""
