"""What requests keep between steps: its tensors on the device, and who holds which part."""
