"""Reads shell and sbatch scripts without running them."""
