"""The split-learning paper's claims, measured again. Run them with `make paper`."""
