# For CI: exits with 1 if a run under outputs/ is slower than the first of its kind.
fail_on_regression: true
