from workbench.common.progress import is_interactive as is_interactive
