"""An export that runs without TVM or the workbench: from C, or from Python with numpy alone."""
