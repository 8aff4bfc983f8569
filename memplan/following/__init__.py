"""Gets through a long program without missing its peak. `docs/design.md` explains how."""
