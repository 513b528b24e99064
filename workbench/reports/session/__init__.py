"""A notebook while it runs: `workbench.Run`, and the record of its cells."""
