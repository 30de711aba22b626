"""What a user asks for, from start to end: train, resume, sweep, tune, eval, record, report and check."""
