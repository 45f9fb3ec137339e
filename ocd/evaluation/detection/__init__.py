"""Class-agnostic COCO AP and AR for boxes and masks, and CorLoc."""
