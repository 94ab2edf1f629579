"""What a training step would launch and move on a GPU, counted on the simulated grid."""
