"""What setup.py needs beyond `torch.utils.cpp_extension`. Not installed."""
