"""From a name to a checked batch of environments: the spec, one adapter for each kind, and the trial."""
