"""Experience on its way to the learner: items, their assembler, replay and datasets."""
