"""One module for each notebook. Each returns tables, and none imports another."""
