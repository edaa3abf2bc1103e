"""The parts of `scripts/check-real-model`."""
