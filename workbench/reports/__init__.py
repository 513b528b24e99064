"""Parameters, run folders, logs, plots and pages. Nothing here imports TVM."""
