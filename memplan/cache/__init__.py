"""Traces and answers on disk. Whatever is in doubt is worked out again."""
