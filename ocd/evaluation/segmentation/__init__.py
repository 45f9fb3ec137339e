"""Segmentation metrics, their protocol, and the clustering baselines."""
