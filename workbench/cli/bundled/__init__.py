"""The scripts that `workbench bundle` copies beside an export. They import numpy, and PyTorch if it is there."""
