"""Post-processing of soft masks: resizing, merging and refinement."""
