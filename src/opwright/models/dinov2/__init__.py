"""DINOv2, from a photo to its features."""
