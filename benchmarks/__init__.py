"""Speed measurements. They are not tests: run them on a quiet machine, with `make bench`."""
