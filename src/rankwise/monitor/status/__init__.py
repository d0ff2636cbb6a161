"""What `rankwise status` shows: overview (pure) -> writer -> folder -> text (pure). Nothing here loads torch."""
