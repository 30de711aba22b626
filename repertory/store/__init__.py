"""What a run stores: its folder, checkpoints, policies and exports."""
