"""Traces, answers and probes on disk. Whatever is in doubt is worked out again."""
