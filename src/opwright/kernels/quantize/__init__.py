"""Weight quantisation: encoding ggml's blocks, and repacking them for a device."""
