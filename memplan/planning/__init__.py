"""From traces to answers. Nothing here imports torch."""
