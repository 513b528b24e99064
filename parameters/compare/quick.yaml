# Every run under outputs/.
tolerance: 0.05
