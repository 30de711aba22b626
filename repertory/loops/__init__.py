"""The loops of the actor, the learner and the evaluator, and the run's metrics."""
