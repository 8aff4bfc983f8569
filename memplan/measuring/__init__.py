"""Real steps on a real GPU, each run in a fresh child process."""
