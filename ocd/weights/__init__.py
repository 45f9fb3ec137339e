"""Locates pretrained weights, and maps their tensor names."""
