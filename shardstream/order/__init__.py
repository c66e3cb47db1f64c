"""Who reads what, and when. Pure arithmetic: no I/O and no threads."""
