"""Training steps and single layers on a GPU, beside eager PyTorch, Inductor and Liger-Kernel."""
