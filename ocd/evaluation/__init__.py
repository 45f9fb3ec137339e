"""Evaluation metrics, computed from arrays or a predict function, independently of the trainer."""
