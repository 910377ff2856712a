"""The parts of speed.py. Each has `rows(wanted, with_peers)`, which yields a dict for each job."""
