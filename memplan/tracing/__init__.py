"""Gets a trace of any job, be it a named model or a program."""
