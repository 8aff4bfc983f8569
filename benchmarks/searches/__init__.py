"""Recommended batches put to the test on a real GPU: long runs, and a race with Lightning's Tuner."""
