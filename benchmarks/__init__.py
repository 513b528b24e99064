"""The measurements behind docs/figures.md. Run them with `make bench`, on an otherwise idle machine."""
