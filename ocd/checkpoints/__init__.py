"""Run directories, exports and the CODA authors' checkpoints, behind one loader."""
