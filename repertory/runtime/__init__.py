"""What every process of a run needs: seeds, devices, compilation, files and messages for the user."""
