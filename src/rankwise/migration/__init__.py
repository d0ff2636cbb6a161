"""Reading a repo, to see which of its functions `rankwise.compat` can replace. Nothing here imports torch."""
