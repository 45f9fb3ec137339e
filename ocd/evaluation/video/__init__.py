"""FG-ARI and mBO over whole videos."""
