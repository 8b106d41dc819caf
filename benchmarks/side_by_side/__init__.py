"""What `engines` and `online` share to run Warploom and vLLM on one GPU, each in processes of its own."""
