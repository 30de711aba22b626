"""`--init-from`: a new run's first state, from another run's weights or actions."""
