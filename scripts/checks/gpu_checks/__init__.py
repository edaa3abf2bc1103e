"""The checks behind `scripts/check-gpu`."""
